"""Says which row each draw takes. This is a pure function, so a resume needs only the draw cursor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from verl_ext.core.seeding import derive_seed

_PERIOD = 10_000
"""Roughly the number of draws after which a mixture's pattern of data sources repeats."""


def permutation(size: int, seed: int) -> np.ndarray:
    # RandomState, unlike Generator, promises the same numbers in every NumPy version.
    return np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32]).permutation(size)


@dataclass
class Order:
    """The plain order: each row once an epoch, in a permutation that follows from the seed and the epoch."""

    size: int
    seed: int
    shuffle: bool

    def __post_init__(self) -> None:
        self._permutation = lru_cache(maxsize=2)(permutation)  # two, since workers run ahead into the next epoch

    def locate(self, draw: int) -> tuple[int, int, int]:
        """Return a draw's epoch, its position in that epoch, and its row."""
        epoch, position = divmod(draw, self.size)
        if not self.shuffle:
            return epoch, position, position
        return epoch, position, int(self._permutation(self.size, derive_seed(self.seed, "order", epoch))[position])

    def peers(self, index: int) -> Sequence[int]:
        """Return the rows that a curriculum may draw in place of this one."""
        return range(self.size)


class Mixture:
    """The order under `data.source_weights`.

    Each data source gets its share of the draws, evenly spread, and goes through its rows in epochs of its own.
    """

    def __init__(self, sources: np.ndarray, weights: dict[str, float], seed: int, shuffle: bool) -> None:
        """`sources` has the name of each row's data source."""
        self.size = len(sources)
        self._sources = sources
        self._members = {name: np.flatnonzero(sources == name) for name in sorted(weights) if weights[name]}
        self._orders = {
            name: Order(len(rows), derive_seed(seed, name), shuffle) for name, rows in self._members.items()
        }
        self._shares = {name: weights[name] / sum(weights[other] for other in self._members) for name in self._members}
        self._quotas = {name: max(round(share * _PERIOD), 1) for name, share in self._shares.items()}
        # A source's quota is its number of draws in a period. Its k-th lies at (k + 0.5) / quota of the period.
        slots = [((slot + 0.5) / quota, name, slot) for name, quota in self._quotas.items() for slot in range(quota)]
        self._slots = [(name, slot) for _, name, slot in sorted(slots)]

    def locate(self, draw: int) -> tuple[int, int, int]:
        """Return the epoch of the draw's data source, the draw's position in the run's epoch, and its row."""
        period, place = divmod(draw, len(self._slots))
        name, slot = self._slots[place]
        epoch, _, index = self._orders[name].locate(period * self._quotas[name] + slot)
        return epoch, draw % self.size, int(self._members[name][index])

    def peers(self, index: int) -> Sequence[int]:
        """Return the rows of the same data source."""
        return self._members[self._sources[index]]  # type: ignore[return-value]
