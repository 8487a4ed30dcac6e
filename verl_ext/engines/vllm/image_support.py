"""Whether vLLM would read a model's images as transformers does. Where it would not, it gives no error of its own."""

from typing import Any

from verl_ext.compat.verl.keys import ARR
from verl_ext.config.settings import EngineSettings
from verl_ext.core.errors import UserError
from verl_ext.models.config import load_model_config
from verl_ext.system.versions import vllm_release

# Earlier releases can end a prefill chunk inside an image, whose first tokens then never see its last.
_FIRST_WITH_WHOLE_IMAGES = 0, 36


def has_two_way_attention(config: Any) -> bool:
    """Return whether an image's tokens attend to its later tokens too, in any layer."""
    is_chosen = getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    return is_chosen or config.model_type == "gemma3"


def why_vllm_reads_no_images(settings: EngineSettings) -> str | None:
    """Return why this engine cannot be given images, as a clause, or None if it can or is not vLLM."""
    if settings.name != "vllm":
        return None
    if settings.engine_kwargs.vllm.get("speculative_config"):
        return "with a speculative_config, vLLM may sample an image's placeholder token"
    model = settings.model
    config = load_model_config(model.path, model.trust_remote_code, model.override_config)
    if not has_two_way_attention(config):
        return None
    two_way = f"in {model.path} ({config.model_type}) an image's tokens attend to each other in both directions"
    if settings.device == "cpu":
        return f"{two_way}, which vLLM cannot do on CPU"
    if (vllm_release() or _FIRST_WITH_WHOLE_IMAGES) < _FIRST_WITH_WHOLE_IMAGES:
        return two_way + ", which vLLM does reliably only from {}.{} on".format(*_FIRST_WITH_WHOLE_IMAGES)
    if config.model_type == "gemma3" and config.mm_tokens_per_image > config.text_config.sliding_window:
        return f"{two_way}, which vLLM leaves out for an image that is longer than the sliding window"
    return None


def require_image_support(settings: EngineSettings) -> None:
    """Refuse a run with images that its engine would get wrong."""
    if settings.model.reads_images and (reason := why_vllm_reads_no_images(settings)):
        raise UserError(f"The run has images, but {reason}. Set {ARR}.rollout.name=torch.")
