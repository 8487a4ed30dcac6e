"""The learner's matmuls, which go to oneDNN on processors where it is faster than MKL.

MKL, which torch calls, uses AVX-512 on Intel's processors only, and on AMD's it reaches under half of oneDNN's speed.
The two libraries round differently, so the choice depends on the processor and never on a timing.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_ext.kernels.cpu.internals import mkldnn_linear

# oneDNN cannot add in place, so `add_matmul` takes this many rows at a time to keep its temporary tensor small.
ROWS_PER_ADD = 2048


@functools.cache
def prefers_onednn() -> bool:
    """Return whether this is an AMD processor with AVX-512."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    is_supported = all(part.is_cpu and part.dtype == torch.float32 and part.numel() > 0 for part in (left, right))
    return is_supported and prefers_onednn()


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    dense = weight if weight.T.is_contiguous() else weight.contiguous()  # other strides get a slow kernel
    return mkldnn_linear(inputs, dense)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` with the faster library.

    The oneDNN operator has no derivative, so call this only where autograd is off, as in a custom function's passes.
    """
    if not _suits_onednn(inputs, weight):
        return F.linear(inputs, weight, bias)
    outputs = onednn_linear(inputs, weight)
    return outputs if bias is None else outputs.add_(bias)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right.T)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to `total` in place, and return `total`."""
    if not _suits_onednn(left, right):
        return total.addmm_(left, right)
    for total_rows, rows in zip(total.split(ROWS_PER_ADD), left.split(ROWS_PER_ADD), strict=True):
        # If `left` is a transposed matrix, a slice of its rows has gaps, and torch is slow to transpose those.
        # So close the gaps first, keeping the layout.
        dense = rows if rows.is_contiguous() else rows.T.contiguous().T
        total_rows.add_(onednn_linear(dense, right.T))
    return total
