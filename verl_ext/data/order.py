"""Which row each draw takes. It is a pure function, so the draw cursor is all that a resume needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from verl_ext.core.seeding import derive_seed

_PERIOD = 10_000
"""Draws after which the turns of the sources repeat."""


def permutation(size: int, seed: int) -> np.ndarray:
    # RandomState, unlike Generator, promises the same numbers in every NumPy version.
    return np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32]).permutation(size)


@dataclass
class Order:
    size: int
    seed: int
    shuffle: bool

    def __post_init__(self) -> None:
        self._permutation = lru_cache(maxsize=2)(permutation)  # workers run ahead across an epoch's end

    def locate(self, draw: int) -> tuple[int, int, int]:
        """The epoch, position and row of a draw."""
        epoch, position = divmod(draw, self.size)
        if not self.shuffle:
            return epoch, position, position
        return epoch, position, int(self._permutation(self.size, derive_seed(self.seed, "order", epoch))[position])

    def peers(self, index: int) -> Sequence[int]:
        """The rows that may be drawn in place of this one."""
        return range(self.size)


class Mixture:
    """Each source gets its share of the draws, evenly spread, and goes through its own rows in epochs of its own."""

    def __init__(self, sources: np.ndarray, weights: dict[str, float], seed: int, shuffle: bool) -> None:
        """`sources` has each row's."""
        self.size, self._sources = len(sources), sources
        self._members = {name: np.flatnonzero(sources == name) for name in sorted(weights) if weights[name]}
        self._orders = {name: Order(len(own), derive_seed(seed, name), shuffle) for name, own in self._members.items()}
        self._shares = {name: weights[name] / sum(weights[own] for own in self._members) for name in self._members}
        self._quotas = {name: max(round(share * _PERIOD), 1) for name, share in self._shares.items()}
        turns = [((turn + 0.5) / quota, name, turn) for name, quota in self._quotas.items() for turn in range(quota)]
        self._turns = [(name, turn) for _, name, turn in sorted(turns)]

    def locate(self, draw: int) -> tuple[int, int, int]:
        """The epoch of its source, its position in the run's epoch, and its row."""
        period, place = divmod(draw, len(self._turns))
        name, turn = self._turns[place]
        epoch, _, index = self._orders[name].locate(period * self._quotas[name] + turn)
        return epoch, draw % self.size, int(self._members[name][index])

    def peers(self, index: int) -> Sequence[int]:
        return self._members[self._sources[index]]  # type: ignore[return-value]
