"""What the fast paths assume of an architecture. Probes on the loaded model catch what these rules miss."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from verl_ext.core.sampling import Tolerance
from verl_ext.kernels.log_probs import LogitTransform
from verl_ext.models.layers import decoder_of, mixers_of

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_MIXER_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}
_TOKENWISE_LAYERS = {"mlp", "moe"}
MISFITS = AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError
"""What a model's code raises when it is called in a way that it was not written for."""


@dataclass(frozen=True)
class Architecture:
    """What a model's structure allows.

    Example:
        if not Architecture.of(model).obstacle:
            ...  # the prefix tree and the paged engine can run it
    """

    obstacle: str | None
    """Why tokens reach each other in a way that the fast paths cannot follow, if they do."""
    recurrent: bool
    """Whether some layers carry a state from each token to the next."""
    logits: LogitTransform

    @classmethod
    def of(cls, model: Any) -> "Architecture":
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        logits = LogitTransform(scale, getattr(config, "final_logit_softcapping", None))
        return cls(_obstacle(model, config), bool(mixers_of(model)), logits)


def _obstacle(model: Any, config: Any) -> str | None:
    mixers, kinds = mixers_of(model).values(), set(getattr(config, "layer_types", None) or ())
    if unknown := sorted(kinds - _ATTENTION_LAYERS - _TOKENWISE_LAYERS - (_MIXER_LAYERS if mixers else set())):
        return f"it has layers of the kind {unknown[0]}"
    within_mixers = {part for mixer in mixers for part in mixer.modules()}
    if any(isinstance(part, nn.Conv1d) and part not in within_mixers for part in model.modules()):
        return "it has a convolution outside its recurrent layers"
    if not (mixers or model.is_backend_compatible() or decoder_of(model)._can_set_attn_implementation()):
        return "its attention cannot be replaced"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention's temperature depends on a token's place in the batch"
    return None


def misfit(error: Exception) -> str:
    """Describe what a probe raised, unless it is a fault of the machine, which no other path would cure."""
    faults = torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError
    if isinstance(error, faults) or type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        raise error
    return next(iter(str(error).splitlines()), type(error).__name__)


def agree(fast: Tensor, plain: Tensor) -> bool:
    """For log-probs that were computed in float32. In bfloat16, rounding moves them as far as many a fault does."""
    gap = (fast - plain).abs()
    return Tolerance.of("float32").allows(gap.max().item(), gap.mean().item())
