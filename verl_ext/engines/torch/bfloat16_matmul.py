"""The engine's batch-invariant matmul for bfloat16 weights on a CPU.

With AMX, oneDNN orders a row's sum by the number of rows in the call. So every call gets the same number: rows are cut
into tiles, and the last is padded with zeros. One kernel then serves every batch. It could still treat the rows of a
tile unequally, or divide a sum among threads. `find_problem` tests the first, and `_may_use_threads` the second.
"""

import functools
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_ext.kernels import bfloat16
from verl_ext.kernels.threads import threads


@functools.cache
def tile_rows() -> int:
    """Return the rows of one call. AMX needs many to reach its speed. Without it, padding costs more."""
    return 64 if torch.cpu.get_capabilities().get("amx_bf16") else 32


class Bfloat16Matmul:
    """Multiplies float32 or bfloat16 rows by a prepacked bfloat16 weight. It has the forms of `PrepackedMatmul`."""

    def __init__(self, weight: Tensor) -> None:
        self.shape = weight.shape
        self._packed = bfloat16.pack(weight, tile_rows())

    def __call__(self, rows: Tensor) -> Tensor:
        """The result has the dtype of the rows."""
        return self._by_tiles(rows, rows.dtype)

    def with_silu(self, rows: Tensor) -> Tensor:
        return self._by_tiles(rows, torch.bfloat16, silu=True)

    def combined(self, rows: Tensor, operation: Literal["add", "mul"], other: Tensor) -> Tensor:
        """Add `other` to the result, or multiply by it. The kernel would round a sum, so that is made outside it."""
        if operation == "add":
            return self._by_tiles(rows, other.dtype).add_(other)
        return self._by_tiles(rows, torch.bfloat16, times=other)

    def _by_tiles(self, rows: Tensor, dtype: torch.dtype, silu: bool = False, times: Tensor | None = None) -> Tensor:
        size, outputs = tile_rows(), rows.new_empty(len(rows), self.shape[0], dtype=dtype)

        def tile(values: Tensor, start: int) -> Tensor:
            part = values[start : start + size]
            return part if len(part) == size else F.pad(part, (0, 0, 0, size - len(part)))

        with nullcontext() if _may_use_threads(self.shape, torch.get_num_threads()) else threads(1):
            for start in range(0, len(rows), size):
                factors = None if times is None else tile(times, start)
                result = bfloat16.linear(tile(rows, start), self._packed, silu, factors)
                outputs[start : start + size] = result[: len(rows) - start]
        return outputs


def find_problem(matmuls: Iterable[object]) -> str | None:
    """Return why one of these matmuls is not batch-invariant in bfloat16, as a clause for a message, or None."""
    for shape in sorted({matmul.shape for matmul in matmuls if isinstance(matmul, Bfloat16Matmul)}):
        if not _treats_rows_alike(shape):
            return f"bfloat16 matmul by a weight of {tuple(shape)} is not batch-invariant on this processor"
    return None


def _treats_rows_alike(shape: torch.Size) -> bool:
    """Return whether a row gets the same bits at every place in a tile, and whatever the other rows are."""
    rows, weight = _cancelling(shape)
    packed = bfloat16.pack(weight, len(rows))
    with nullcontext() if _may_use_threads(shape, torch.get_num_threads()) else threads(1):
        together = _every_form(rows, packed)
        moved = _every_form(rows.roll(1, 0), packed)  # each place agrees with the next, so all agree
        alone = _every_form(F.pad(rows[:1], (0, 0, 0, len(rows) - 1)), packed)
    return torch.equal(moved, together.roll(1, 0)) and torch.equal(alone[0], together[0])


@functools.cache
def _may_use_threads(shape: torch.Size, count: int) -> bool:
    """Return whether the current `count` threads give the bits of one. If not, weights of this shape get one."""
    if count == 1:
        return True
    rows, weight = _cancelling(shape)
    with threads(1):
        expected = _every_form(rows, bfloat16.pack(weight, len(rows)))
    return torch.equal(_every_form(rows, bfloat16.pack(weight, len(rows))), expected)


def _every_form(rows: Tensor, packed: Tensor) -> Tensor:
    plain = bfloat16.linear(rows, packed)
    return torch.cat([plain, bfloat16.linear(rows, packed, silu=True), bfloat16.linear(rows, packed, times=plain)], 1)


def _cancelling(shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Return a tile and a weight whose products cancel in pairs.

    Each sum is then nothing but its own rounding error, which shows the order of its terms. In a sum of ordinary
    values, the final rounding to bfloat16 would nearly always hide that order.
    """
    (outputs, inputs), generator = shape, torch.Generator().manual_seed(0)
    rows, weight = (torch.randn(count, inputs // 2, generator=generator).bfloat16() for count in (tile_rows(), 64))
    order = torch.randperm(inputs, generator=generator)
    rows, weight = (F.pad(torch.cat(pair, 1), (0, inputs % 2))[:, order] for pair in ((rows, rows), (weight, -weight)))
    return rows, weight[torch.arange(outputs) % len(weight)]
