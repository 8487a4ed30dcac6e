"""Stochastic rounding of weights to bfloat16, so that small updates are not lost.

A published weight lies on the grid of bfloat16, and an update at a rate of 1e-6 moves it by about a thousandth of the
grid's step. Rounded to the nearest value, it would not change for hundreds of updates. So each weight is first moved by
a random offset of less than half a step. Its rounded value is then right on average, however small the update.

The offset follows from the weight's place in its tensor alone. It is the same in every step, on any number of ranks and
in every run, so a weight flips once as it passes its threshold, and successive versions differ no more than they must.
"""

from functools import cache

import torch
from torch import Tensor

_HALF_STEP = 1 << 15  # bfloat16 drops the last 16 bits of float32
_PERIOD = 1_048_573  # a prime, so that the offsets do not repeat from row to row


def add_offsets(values: Tensor, first_row: int = 0) -> None:
    """Move each float32 value by its offset, in place. `values` are a tensor's rows from `first_row` on."""
    bits = values.view(torch.int32).view(-1)
    phase = first_row * values.shape[1:].numel() % _PERIOD
    offsets = _offsets(values.device)[phase : phase + _PERIOD]
    for part in bits.split(_PERIOD):
        magnitude = part.view(torch.float32).abs()
        is_ordinary = (magnitude >= torch.finfo(torch.float32).tiny) & magnitude.isfinite()  # others could turn NaN
        part.add_(offsets[: len(part)] * is_ordinary)


def round_stochastically(values: Tensor, dtype: torch.dtype, first_row: int = 0) -> Tensor:
    """Return the values in `dtype`. Only from float32 to bfloat16 does that differ from `to`."""
    if (values.dtype, dtype) == (torch.float32, torch.bfloat16):
        values = values.clone(memory_format=torch.contiguous_format)
        add_offsets(values, first_row)
    return values.to(dtype)


def add_rounded(base: Tensor, change: Tensor) -> Tensor:
    """Return `base + change` in the dtype of `base`, as when a LoRA adapter is merged."""
    return round_stochastically(base.float() + change.to(base.device, torch.float32), base.dtype)


def offset_master_weights(values: Tensor, first_row: int) -> None:
    """Add their offsets to the float32 weights that lie on the grid of bfloat16, which they still round to.

    From then on, the plain casts of FSDP and of the engines round stochastically, and all give the same weights.
    """
    on_grid = values == values.bfloat16()
    moved = values.clone()
    add_offsets(moved, first_row)
    torch.where(on_grid, moved, values, out=values)


@cache
def _offsets(device: torch.device) -> Tensor:
    """Return two periods of offsets, in units of the last bit of float32."""
    generator = torch.Generator().manual_seed(0)
    period = torch.randint(1 - _HALF_STEP, _HALF_STEP, (_PERIOD,), generator=generator, dtype=torch.int32)
    return period.repeat(2).to(device)
