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
    """Moments by name. A name that has no values yet gives empty ones.

    Values on a GPU count only from `pooled` on, since reading them at once would stall the pass that adds them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._on_device: list[tuple[str, Tensor, Tensor | None]] = []

    def __missing__(self, name: str) -> Moments:
        return Moments()

    def add(self, name: str, values: Tensor, mask: Tensor | None = None) -> None:
        """Add the values or, with a `mask`, those where it is true."""
        values = values.detach()
        if not values.is_cpu:
            self._on_device.append((name, values.clone(), mask))  # a loss of the user's may reuse its tensor
        elif (values := values if mask is None else values[mask]).numel():
            array = values.double().numpy()
            figures = array.sum(), (array * array).sum(), array.min(), array.max()
            self[name] += Moments(array.size, *map(float, figures))

    def pooled(self, gather: Gather) -> "Stats":
        """Return the statistics of all ranks together. Every rank must call it."""
        for name, values, mask in self._on_device:
            self.add(name, values.cpu(), None if mask is None else mask.cpu())
        self._on_device.clear()
        pooled = Stats()
        for stats in gather(self):
            for name, moments in stats.items():
                pooled[name] += moments
        return pooled
