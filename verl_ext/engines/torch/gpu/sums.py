"""Batch-invariant sums. torch spreads a row over more threads when there are few rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_STEP = 2048


def sum_rows(values: Tensor) -> Tensor:
    """Sum along the last dimension, in float32."""
    width, sums = values.shape[-1], values.new_empty(values.shape[:-1], dtype=torch.float32)
    _sum_rows[(sums.numel(),)](values.contiguous(), sums, width, min(triton.next_power_of_2(width), _MAX_STEP))
    return sums


# For an aligned address Triton would load several numbers at once, and so give each thread other terms.
@triton.jit(do_not_specialize_on_alignment=["values"])
def _sum_rows(values: tl.tensor, sums: tl.tensor, width: tl.tensor, STEP: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    totals = tl.zeros((STEP,), tl.float32)
    for start in range(0, width, STEP):
        column = start + tl.arange(0, STEP)
        totals += tl.load(values + row * width + column, column < width, 0.0).to(tl.float32)
    tl.store(sums + row, tl.sum(totals, 0))
