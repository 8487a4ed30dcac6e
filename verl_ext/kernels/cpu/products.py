"""The learner's matrix products, by oneDNN on the processors where that is the quicker library.

MKL, which torch calls, uses AVX-512 on Intel's processors only. On AMD's it reaches under half of oneDNN's rate.
The choice goes by the processor and never by a timing, since the two round differently.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

ADDED_ROWS = 2048  # oneDNN cannot add in place, and a whole head's gradient would be a large temporary


@functools.cache
def prefers_onednn() -> bool:
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    has_operators = hasattr(torch.ops.mkldnn, "_linear_pointwise") and hasattr(torch.cpu, "get_capabilities")
    return has_operators and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        all(part.is_cpu and part.dtype == torch.float32 and part.numel() for part in (left, right)) and prefers_onednn()
    )


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    dense = weight if weight.T.is_contiguous() else weight.contiguous()  # other strides get a slow reference kernel
    return torch.ops.mkldnn._linear_pointwise.default(inputs, dense, None, "none", [], "")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`, outside autograd."""
    if not _suits_onednn(inputs, weight):
        return F.linear(inputs, weight, bias)
    outputs = onednn_linear(inputs, weight)
    return outputs if bias is None else outputs.add_(bias)


def product(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right.T)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if not _suits_onednn(left, right):
        return total.addmm_(left, right)
    for own, rows in zip(total.split(ADDED_ROWS), left.split(ADDED_ROWS), strict=True):
        dense = rows if rows.is_contiguous() else rows.T.contiguous().T  # torch transposes only dense ones quickly
        own.add_(onednn_linear(dense, right.T))
    return total
