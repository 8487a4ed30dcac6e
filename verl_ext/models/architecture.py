"""What the fast paths assume of an architecture. Probes on the loaded model catch what these rules miss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from verl_ext.core.sampling import Tolerance
from verl_ext.kernels.log_probs import LogitTransform

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def logit_transform(model: Any) -> LogitTransform:
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return LogitTransform(scale, getattr(config, "final_logit_softcapping", None))


def prefix_sharing_obstacle(model: Any, max_length: int) -> str | None:
    """Say why a token's state is more than softmax attention over all its ancestors, if it is."""
    config = model.config.get_text_config()
    if not model.is_backend_compatible() and not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    if set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return "it has layers other than attention"
    for setting in ("sliding_window", "attention_chunk_size"):
        if 0 < (getattr(config, setting, None) or 0) < max_length:
            return f"its {setting} is shorter than the longest sequence"
    if getattr(config, "attn_logit_softcapping", None) or any("sinks" in name for name, _ in model.named_parameters()):
        return "its attention is not a plain softmax"
    rope = getattr(config, "rope_parameters", None) or {}
    unscaled = rope.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", 0)
    if rope.get("rope_type") in ("dynamic", "longrope") and max_length > unscaled:
        return "its rotary scaling depends on the longest sequence in the batch"
    return None


@contextmanager
def attention_implementation(model: Any, name: str) -> Iterator[None]:
    before = model.config._attn_implementation
    model.set_attn_implementation(name)
    try:
        yield
    finally:
        model.set_attn_implementation(before)


def agree(fast: Tensor, plain: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sets of log-probs differ by no more than rounding in `dtype` explains."""
    gap = (fast - plain).abs()
    return Tolerance.of(dtype).allows(gap.max().item(), gap.mean().item())
