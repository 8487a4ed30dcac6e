"""Which row each draw takes. It is a pure function, so the draw cursor is all that a resume needs."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from verl_ext.core.seeding import derive_seed


@lru_cache(maxsize=4)
def permutation(size: int, seed: int) -> np.ndarray:
    # RandomState, unlike Generator, promises the same numbers in every NumPy version.
    return np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32]).permutation(size)


@dataclass(frozen=True)
class Order:
    size: int
    seed: int
    shuffle: bool

    def locate(self, draw: int) -> tuple[int, int, int]:
        """The epoch, position and row of a draw."""
        epoch, position = divmod(draw, self.size)
        if not self.shuffle:
            return epoch, position, position
        return epoch, position, int(permutation(self.size, derive_seed(self.seed, "order", epoch))[position])
