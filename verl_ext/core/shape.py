"""A model's sizes, and the FLOPs of a pass through it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    """The sizes of one attention layer."""

    heads: int
    key_heads: int
    width: int
    """The size of one head."""
    window: int | None = None
    """The length of its sliding window, or None for full attention."""


@dataclass(frozen=True, kw_only=True)
class ExpertShape:
    """The sizes of a model's mixture-of-experts layers."""

    layers: int
    count: int
    """The routed experts of one layer."""
    per_token: int
    parameters: int
    """The parameters of one layer's routed experts together."""
    stack_widths: tuple[tuple[str, int], ...]
    """For each of a layer's stacked matrices, its name and the sum of the experts' input and output sizes."""
    is_divisible: bool
    """Whether every parameter belongs to one expert, so that ranks can divide the experts among them."""

    @property
    def id_dtype(self) -> np.dtype:
        """The smallest type that holds an expert's number."""
        return np.min_scalar_type(self.count - 1)


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The sizes of a model that the estimates of memory and FLOPs need."""

    parameters: int
    active_parameters: int
    """The parameters that one token is multiplied with.

    This leaves out the embedding and the experts that the token is not routed to.
    """
    largest_block: int
    """The parameters of the largest decoder block, which FSDP gathers all at once."""
    outside_blocks: int
    """The parameters outside the decoder blocks, such as the embedding and the output head."""
    layers: int
    hidden: int
    intermediate: int
    """The total width of the feed-forward parts that one token passes through in a layer."""
    vocabulary: int
    attention: tuple[AttentionShape, ...]
    """One entry for each layer that has attention."""
    linear_widths: int = 0
    """The sum of all linear layers' input and output sizes. Times the rank, it gives LoRA's parameters."""
    norms: int = 2
    """How often a block normalises its hidden states. Each time leaves copies in float32 for the backward pass."""
    experts: ExpertShape | None = None
    """None for a dense model."""

    @property
    def kv_elements_per_token(self) -> int:
        """How many numbers one token takes in the KV cache."""
        return sum(2 * layer.key_heads * layer.width for layer in self.attention)

    def flops(self, lengths: np.ndarray) -> np.ndarray:
        """Return the FLOPs of a forward pass over a sequence of each given length.

        A token costs 2 FLOPs for each parameter that it is multiplied with. In attention, a pair of a query and a key
        costs 4 * heads * head size: half for the score, and half for the weighted value.
        """
        lengths = lengths.astype(np.float64)
        total = 2 * self.active_parameters * lengths
        for window, width in self._widths_by_window.items():
            reach = np.minimum(lengths, window or np.inf)
            # The first `reach` tokens see 1, 2, ..., `reach` keys, and each later token sees `reach`.
            pairs = reach * (reach + 1) / 2 + (lengths - reach) * reach
            total += 4 * width * pairs
        return total

    @cached_property
    def _widths_by_window(self) -> Counter[int | None]:
        widths = Counter[int | None]()
        for layer in self.attention:
            widths[layer.window] += layer.heads * layer.width
        return widths


@dataclass(frozen=True)
class Sizes:
    """The sizes of the models that a run loads.

    A critic, and a reference that copies the policy, are taken to be as large as the policy.
    """

    policy: ModelShape
    reward_model_parameters: int = 0
    frozen_parameters: int = 0
    """The parameters of the teachers, and of a reference that is a different model."""
    tower_parameters: int = 0
    """The parameters of the policy's vision tower, if the run reads images."""
    trains_tower: bool = False
