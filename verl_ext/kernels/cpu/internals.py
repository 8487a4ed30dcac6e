"""The private torch operators that the CPU kernels call. A missing one is an error, never a silent slow path."""

from typing import Any

import torch
from torch import Tensor

from verl_ext.core.private_api import private_attribute

_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def flash_attention(*arguments: Any, **options: Any) -> Any:
    """The kernel behind `scaled_dot_product_attention`. Unlike that function, it also returns the log-sum-exp."""
    return private_attribute(torch.ops.aten, _FLASH, "torch")(*arguments, **options)


def flash_attention_backward(*arguments: Any, **options: Any) -> Any:
    return private_attribute(torch.ops.aten, f"{_FLASH}_backward", "torch")(*arguments, **options)


def mkldnn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Compute `inputs @ weight.T` with oneDNN. torch's public functions send float32 matmuls to MKL."""
    linear = private_attribute(torch.ops.mkldnn, "_linear_pointwise", "torch")
    return linear.default(inputs, weight, None, "none", [], "")
