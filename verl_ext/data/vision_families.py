"""The families of models whose images are read.

Each feeds an image to its decoder in its own way, and a way that we do not know would go wrong without an error. So,
unlike with text, a family counts only once the tests compare it with transformers.
"""

from typing import Any

from verl_ext.config.settings import ModelSettings
from verl_ext.core.errors import UserError
from verl_ext.core.hub import from_pretrained

FAMILIES = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("gemma3", "gemma4", "glm4v", "idefics3", "llava", "mistral3"),
)
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def why_no_images(model: ModelSettings) -> str | None:
    """Return why this model cannot be given images, as a clause, or None if it can."""
    config = _config(model)
    if getattr(config, "vision_config", None) is None:
        return f"{model.path} has no vision tower"
    if config.model_type not in FAMILIES:
        return f"{model.path} is of the family {config.model_type}, and images are read by {', '.join(FAMILIES)} only"
    return None


def require_vision_family(model: ModelSettings) -> Any:
    """Return the config of a model that can be given images. Any other is a `UserError`."""
    if reason := why_no_images(model):
        raise UserError(f"The run has images, but {reason}. Name a model that reads them, or leave them out.")
    return _config(model)


def placeholder_ids(model: ModelSettings) -> tuple[int, ...]:
    """Return the tokens that a policy must never sample in a run with images."""
    if not model.reads_images:
        return ()
    config = _config(model)
    ids = {getattr(config, name, None) for name in _PLACEHOLDERS}
    return tuple(sorted(token for token in ids if token is not None and token < config.get_text_config().vocab_size))


def _config(model: ModelSettings) -> Any:
    from transformers import AutoConfig

    return from_pretrained(AutoConfig.from_pretrained, model.path, trust_remote_code=model.trust_remote_code)
