"""Which fast paths a model's architecture allows, judged from its config and its layers.

The fast paths are the learner's prefix tree and the engine's paged attention. Once a model is loaded, a probe also
compares each with the plain forward pass, and catches what these rules miss.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from verl_ext.core.sampling import Tolerance
from verl_ext.kernels.log_probs import LogitTransform
from verl_ext.models.internals import can_set_attention, is_compiler_error
from verl_ext.models.layers import decoder_of, mixers_of

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_MIXER_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}
_TOKENWISE_LAYERS = {"mlp", "moe"}
PROBE_ERRORS = AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError
"""The errors that a model's code raises when a probe calls it in a way that it was not written for."""


@dataclass(frozen=True)
class Architecture:
    """What a model's structure allows.

    Example:
        if not Architecture.of(model).unsupported_reason:
            ...  # the prefix tree and the paged engine can run it
    """

    unsupported_reason: str | None
    """Why the fast paths cannot run this model, as a clause for a message, or None if they can."""
    recurrent: bool
    """Whether some layers carry a state from each token to the next."""
    logits: LogitTransform
    """The scale and soft cap that the model applies to its logits."""

    @classmethod
    def of(cls, model: Any) -> "Architecture":
        config = model.config.get_text_config()
        multiplier = getattr(config, "logit_scale", None) or 1.0  # as in Cohere
        divisor = getattr(config, "logits_scaling", None) or 1.0  # as in Granite
        logits = LogitTransform(multiplier / divisor, getattr(config, "final_logit_softcapping", None))
        return cls(_find_unsupported_reason(model, config), recurrent=bool(mixers_of(model)), logits=logits)


def _find_unsupported_reason(model: Any, config: Any) -> str | None:
    mixers = mixers_of(model).values()
    supported_kinds = _ATTENTION_LAYERS | _TOKENWISE_LAYERS
    if mixers:
        supported_kinds |= _MIXER_LAYERS
    kinds = set(getattr(config, "layer_types", None) or ())
    if unknown := sorted(kinds - supported_kinds):
        return f"it has layers of the kind {unknown[0]}"
    within_mixers = {part for mixer in mixers for part in mixer.modules()}
    if any(isinstance(part, nn.Conv1d) and part not in within_mixers for part in model.modules()):
        return "it has a convolution outside its recurrent layers"
    if not (mixers or model.is_backend_compatible() or can_set_attention(decoder_of(model))):
        return "its attention cannot be replaced"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention's temperature depends on a token's place in the batch"
    return None


def describe_probe_error(error: Exception) -> str:
    """Return a one-line description of an error that a probe raised.

    Errors of the device, the network or the compiler are raised again, because the plain path would not cure them.
    """
    faults = torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError
    if isinstance(error, faults) or is_compiler_error(error):
        raise error
    return next(iter(str(error).splitlines()), type(error).__name__)


def agree(fast: Tensor, plain: Tensor) -> bool:
    """Return whether two paths' log-probs differ by rounding only.

    Both must have been computed in float32: in bfloat16, rounding moves them as far as many bugs do.
    """
    gap = (fast - plain).abs()
    return Tolerance.of("float32").allows(gap.max().item(), gap.mean().item())
