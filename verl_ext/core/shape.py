"""A model's sizes, and the work that a pass through it takes."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    heads: int
    key_heads: int
    width: int
    """Of one head."""
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """What the estimates of memory and of work need to know of a model."""

    parameters: int
    multiplied: int
    """The parameters that one token is multiplied with: no embedding, and only the experts that it is routed to."""
    largest_block: int
    """Parameters, which a rank gathers all at once."""
    outside_blocks: int
    layers: int
    hidden: int
    intermediate: int
    """Of the feed-forward parts that one token passes in a layer, together."""
    vocabulary: int
    attention: tuple[AttentionShape, ...]
    """One for each layer that has it."""
    linear_widths: int = 0
    """Inputs and outputs of the linear layers, added up, which LoRA's rank multiplies."""

    @property
    def cached_numbers(self) -> int:
        """The keys and values of one token."""
        return sum(2 * layer.key_heads * layer.width for layer in self.attention)

    def flops(self, lengths: np.ndarray) -> np.ndarray:
        """Of a forward pass over a sequence of each length."""
        lengths = lengths.astype(np.float64)
        total = 2 * self.multiplied * lengths
        for window, width in self._widths_by_window.items():
            near = np.minimum(lengths, window or np.inf)
            total += 4 * width * (near * (near + 1) / 2 + (lengths - near) * near)
        return total

    @cached_property
    def _widths_by_window(self) -> Counter[int | None]:
        widths = Counter[int | None]()
        for layer in self.attention:
            widths[layer.window] += layer.heads * layer.width
        return widths


@dataclass(frozen=True)
class Sizes:
    """Of the models that a run loads. A critic, and the policy's own reference, count as large as the policy."""

    policy: ModelShape
    reward_model_parameters: int = 0
    frozen_parameters: int = 0
    """Of the teachers, and of a reference that is another model."""
