"""Running statistics that add up across micro-batches and ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Gather = Callable[[Any], list[Any]]
"""A collective that takes this rank's value and returns every rank's."""


@dataclass(frozen=True)
class Moments:
    """The count, sum, sum of squares and extremes of some numbers. Adding two gives those of their union."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    min: float = float("inf")
    max: float = float("-inf")

    def __add__(self, other: "Moments") -> "Moments":
        sums = self.count + other.count, self.total + other.total, self.squares + other.squares
        return Moments(*sums, min(self.min, other.min), max(self.max, other.max))

    @property
    def mean(self) -> float:
        return self.total / max(self.count, 1)

    @property
    def variance(self) -> float:
        return max(self.squares / max(self.count, 1) - self.mean**2, 0.0)


class Stats(dict[str, Moments]):
    """Moments by name. A name that has no values yet gives empty ones."""

    def __missing__(self, name: str) -> Moments:
        return Moments()

    def add(self, name: str, values: Tensor) -> None:
        if values.numel():
            array = values.detach().double().cpu().numpy()
            figures = array.sum(), (array * array).sum(), array.min(), array.max()
            self[name] += Moments(array.size, *map(float, figures))

    def pooled(self, gather: Gather) -> "Stats":
        """Return the statistics of all ranks together. Every rank must call it."""
        pooled = Stats()
        for stats in gather(self):
            for name, moments in stats.items():
                pooled[name] += moments
        return pooled
