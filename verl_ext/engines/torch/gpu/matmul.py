"""Batch-invariant matmuls. cuBLAS chooses its tiles, and how to split the inner sum, by the number of rows."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 64
_STEP_BYTES = 128  # how much of each row one step of the inner sum takes


def matmul(rows: Tensor, weight: Tensor) -> Tensor:
    """Multiply [rows, inputs] by a contiguous weight of [outputs, inputs]."""
    outputs, inputs = weight.shape
    result = rows.new_empty(len(rows), outputs)
    grid = triton.cdiv(len(rows), _TILE), triton.cdiv(outputs, _TILE)
    _matmul[grid](rows.contiguous(), weight, result, len(rows), inputs, outputs, _TILE, _STEP_BYTES // rows.itemsize)
    return result


def grouped_matmul(rows: Tensor, stack: Tensor, bounds: Tensor) -> Tensor:
    """Multiply `rows[bounds[i] : bounds[i + 1]]` by `stack[i]`. The stack is [experts, outputs, inputs], contiguous."""
    experts, outputs, inputs = stack.shape
    result = rows.new_empty(len(rows), outputs)
    grid = experts, triton.cdiv(outputs, _TILE)
    _grouped_matmul[grid](
        rows.contiguous(), stack, result, bounds, inputs, outputs, _TILE, _STEP_BYTES // rows.itemsize
    )
    return result


@triton.jit(do_not_specialize=["count"])  # the same machine code for every number of rows
def _matmul(
    rows: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    _one_tile(rows, weight, result, tl.program_id(0) * TILE, count, inputs, outputs, TILE, STEP)


@triton.jit
def _grouped_matmul(
    rows: tl.tensor,
    stack: tl.tensor,
    result: tl.tensor,
    bounds: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    expert = tl.program_id(0).to(tl.int64)
    stop = tl.load(bounds + expert + 1)
    for first in range(tl.load(bounds + expert), stop, TILE):
        _one_tile(rows, stack + expert * outputs * inputs, result, first, stop, inputs, outputs, TILE, STEP)


@triton.jit
def _one_tile(
    rows: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Compute this program's columns for the `TILE` rows from `first` on, leaving out those from `stop` on."""
    row = (first + tl.arange(0, TILE).to(tl.int64))[:, None]
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE).to(tl.int64))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, inputs, STEP):
        inner = start + tl.arange(0, STEP)
        left = tl.load(rows + row * inputs + inner[None, :], (row < stop) & (inner[None, :] < inputs), 0.0)
        right = tl.load(weight + column * inputs + inner[:, None], (column < outputs) & (inner[:, None] < inputs), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")  # float32 is not rounded to TF32
    tl.store(result + row * outputs + column, total.to(result.dtype.element_ty), (row < stop) & (column < outputs))
