"""Estimates the tokens of images of very many sizes, for the length check at start-up.

The exact number takes the processor as long as a real image does. transformers' formula for the placeholders takes
microseconds, but leaves out the tokens around and between them. Those are measured on a few sizes, and interpolated.
"""

from collections.abc import Callable, Collection

import numpy as np

from verl_ext.data.internals import count_placeholders
from verl_ext.data.processor import Processor

Size = tuple[int, int]
MEASURED_SIZES = 8
ESTIMATE_ERROR = 0.05
"""The share by which an estimate is taken to be off at most."""


def estimate_lengths(
    processor: Processor, distinct: Collection[Size], measure: Callable[[Size], int]
) -> dict[Size, int]:
    """Return the tokens for each size. `measure` gives the exact number, or raises for a refused size."""
    sizes = sorted(distinct)
    if len(sizes) <= MEASURED_SIZES:
        return {size: measure(size) for size in sizes}
    # If a processor refuses any size, then one of these: the narrowest, the lowest, the slimmest or the flattest.
    sides = np.array(sizes)
    ratios = sides[:, 0] / sides[:, 1]
    extremes = [*sides.argmin(axis=0), ratios.argmin(), ratios.argmax()]
    measured = {at: measure(sizes[at]) for at in extremes}
    counts = np.array(count_placeholders(processor.stock, sizes))
    firsts = np.unique(counts, return_index=True)[1]
    spread = firsts[np.linspace(0, len(firsts) - 1, MEASURED_SIZES).round().astype(int)]
    measured |= {at: measure(sizes[at]) for at in spread}
    others: dict[int, int] = {}  # by the count of placeholders, the most other tokens that came with it
    for at, length in measured.items():
        others[counts[at]] = max(length - counts[at], others.get(counts[at], 0))
    known = sorted(others)
    lengths = counts + np.ceil(np.interp(counts, known, [others[count] for count in known])).astype(int)
    return dict(zip(sizes, lengths.tolist(), strict=True))
