"""What a model's layers mean for a run on GPUs: whether it can repeat, and which kernels it lacks."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from verl_ext.compat.verl.keys import ARR
from verl_ext.config.determinism import cannot_hold
from verl_ext.config.settings import EngineSettings
from verl_ext.core.errors import UserError
from verl_ext.engines.vllm.image_support import has_two_way_attention
from verl_ext.models.layers import mixers_of

_MIXER_KERNELS = "fla", "causal_conv1d", "mamba_ssm"  # transformers uses each if it can import it


def check_model_on_gpus(model: Any, engine: EngineSettings) -> list[str]:
    """Refuse `trainer.deterministic=true` for a model that cannot have it. Return notes for the user."""
    if engine.device != "cuda":
        return []
    if engine.deterministic and (problem := next(_determinism_problems(model, engine), None)):
        raise UserError(problem)
    has_linear_attention = any(hasattr(mixer, "head_k_dim") for mixer in mixers_of(model).values())
    if has_linear_attention and not engine.deterministic and not find_spec("fla"):
        return ["This model's linear attention trains much faster with the extra `linear-attention` installed."]
    if engine.name == "vllm" and engine.model.reads_images and engine.deterministic:
        return ["So that the run repeats, vLLM's vision tower takes one image at a time, which is slower."]
    return []


def _determinism_problems(model: Any, engine: EngineSettings) -> Iterator[str]:
    name = f"{engine.model.path} ({model.config.model_type})"
    use_torch = f"Set {ARR}.rollout.name=torch"
    mixers = sorted({type(mixer).__name__ for mixer in mixers_of(model).values()})
    # vLLM raises for most recurrent layers. For the rest, and for latent attention, it has one kernel for prompts and
    # another for sampled tokens, and timing decides which of them a token gets after a preemption or a cache hit.
    if engine.name == "vllm" and mixers:
        yield cannot_hold(f"vLLM is not batch-invariant for the {mixers[0]} layers of {name}", use_torch)
    if engine.name == "vllm" and getattr(model.config.get_text_config(), "kv_lora_rank", None):
        yield cannot_hold(f"vLLM's latent attention for {name} rounds by what its cache happens to hold", use_torch)
    if engine.name == "vllm" and engine.model.reads_images and has_two_way_attention(model.config):
        yield cannot_hold(f"vLLM may choose the attention kernel of {name} by whether a batch has an image", use_torch)
    if mixers and (package := next(filter(find_spec, _MIXER_KERNELS), None)):
        reason = f"the {mixers[0]} layers of {name} would run on {package}, whose kernels may differ from run to run"
        yield cannot_hold(reason, "Uninstall that package")
