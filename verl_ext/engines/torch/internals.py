"""The private names of torch and transformers that the torch engine uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from verl_ext.core.private_api import private_attribute


def onednn_linear() -> tuple[Any, Any]:
    """Return the operator that packs a weight into oneDNN's layout, and the one that multiplies with the result."""
    return (
        private_attribute(torch.ops.mkldnn, "_reorder_linear_weight", "torch"),
        private_attribute(torch.ops.mkldnn, "_linear_pointwise", "torch"),
    )


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    """Return the function by which a layer of gated experts combines its gate and up projections."""
    return private_attribute(experts, "_apply_gate", "transformers")
