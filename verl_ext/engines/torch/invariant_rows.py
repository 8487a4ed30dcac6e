"""Batch-invariant operations along a tensor's last dimension.

On a CPU torch's own are invariant. On a GPU they choose the order of a sum by the number of rows, or by a row's
address, so they are rebuilt from one sum of ours, a maximum, and arithmetic on single elements.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from verl_ext.engines.torch import gpu

_FIXED_POINT_ONE = 2.0**60


def row_sum(x: Tensor) -> Tensor:
    """Sum each row. On a GPU the result is in float32."""
    if not gpu.uses_triton(x.device):
        return x.sum(-1)
    from verl_ext.engines.torch.gpu.sums import sum_rows

    return sum_rows(x)


def running_sum(probabilities: Tensor) -> Tensor:
    """Return the cumulative sums in float64, since in float32 the rare tokens would be lost."""
    if not gpu.uses_triton(probabilities.device):
        return probabilities.double().cumsum(-1)
    # Whole numbers add up alike in any order. Rounding up keeps every possible token possible.
    return (probabilities * _FIXED_POINT_ONE).ceil().long().cumsum(-1).double() / _FIXED_POINT_ONE


def softmax(x: Tensor) -> Tensor:
    if not gpu.uses_triton(x.device):
        return x.softmax(-1)
    weights = (x.float() - x.amax(-1, keepdim=True)).exp_()
    return weights.div_(row_sum(weights)[..., None]).to(x.dtype)


def log_softmax(x: Tensor) -> Tensor:
    if not gpu.uses_triton(x.device):
        return x.log_softmax(-1)
    shifted = x.float() - x.amax(-1, keepdim=True)
    return shifted.sub_(row_sum(shifted.exp()).log_()[..., None]).to(x.dtype)


def _along_any_dimension(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """Give a function of rows the arguments of torch's `softmax`."""

    def call(x: Tensor, dim: int, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        return function(x.to(dtype or x.dtype).movedim(dim, -1)).movedim(-1, dim)

    return call


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor | None:
    if len(shape) > 1 or eps is None:
        return None
    rows = x.float()
    rows = rows * (row_sum(rows * rows)[..., None] / shape[0] + eps).rsqrt()
    return (rows if weight is None else rows * weight).to(x.dtype)


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor | None:
    rows = _rms_norm(x.float() - row_sum(x)[..., None] / x.shape[-1], shape, weight, eps)
    return None if rows is None else (rows if bias is None else rows + bias).to(x.dtype)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Break ties by the index. A router's scores often tie in bfloat16, and torch promises no order for them."""
    values, indices = (part.narrow(dim, 0, k).contiguous() for part in x.sort(dim=dim, descending=largest, stable=True))
    return torch.return_types.topk((values, indices))


GPU_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "softmax": _along_any_dimension(softmax),
    "log_softmax": _along_any_dimension(log_softmax),
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "topk": _topk,
}
"""What `InvariantOperations` replaces on a GPU only."""
