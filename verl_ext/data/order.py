"""Which row each draw takes. It is a pure function, so the draw cursor is all that a resume needs."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from verl_ext.core.seeding import derive_seed


class Position(NamedTuple):
    epoch: int
    position: int


@lru_cache(maxsize=4)
def permutation(size: int, seed: int) -> np.ndarray:
    # RandomState, unlike Generator, promises the same numbers in every NumPy version.
    return np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32]).permutation(size)


@dataclass(frozen=True)
class Order:
    size: int
    seed: int
    shuffle: bool

    def position(self, draw: int) -> Position:
        if draw < 0:
            raise ValueError(f"Draws are numbered from 0, not {draw}.")
        return Position(*divmod(draw, self.size))

    def advance(self, cursor: int, draws: int) -> int:
        """The cursor after so many more draws. A move that cannot be right raises before anything takes it."""
        if cursor < 0 or draws < 1:
            raise ValueError(f"The cursor cannot move from {cursor} by {draws} draws.")
        return cursor + draws

    def locate(self, draw: int) -> tuple[int, int, int]:
        """The epoch, position and row of a draw."""
        epoch, position = self.position(draw)
        if not self.shuffle:
            return epoch, position, position
        return epoch, position, int(permutation(self.size, derive_seed(self.seed, "order", epoch))[position])
