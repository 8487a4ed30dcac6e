"""The private torch operators that both the learner's and the engine's kernels use."""

from typing import Any

import torch

from verl_ext.core.private_api import private_attribute


def onednn_linear() -> tuple[Any, Any]:
    """Return the operator that packs a weight into oneDNN's layout, and the one that multiplies with the result."""
    return (
        private_attribute(torch.ops.mkldnn, "_reorder_linear_weight", "torch"),
        private_attribute(torch.ops.mkldnn, "_linear_pointwise", "torch"),
    )


def onednn_has_bfloat16() -> bool:
    return private_attribute(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", "torch")()
