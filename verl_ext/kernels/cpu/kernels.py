"""The learner's kernels on a CPU."""

import ctypes
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from torch import Tensor, nn

from verl_ext.kernels.base import Cut, Kernels, Pass
from verl_ext.kernels.cpu import block_attention, products
from verl_ext.kernels.cpu.lean_layers import add_every_gradient, gradient_of, use_lean_layers
from verl_ext.kernels.cpu.side_by_side import run_side_by_side, turn
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.kernels.threads import threads
from verl_ext.kernels.tree_attention import PlainAttention, TreeAttention

_MOST_REPEATED = 1.15  # about what running two micro-batches side by side gains


class CpuKernels(Kernels):
    chunk_logits = 1 << 25
    block_logits = 1 << 19  # the passes of a softmax then stay in the processor's cache
    lean = side_by_side = False

    def attention(self, tree: PrefixTree, device: torch.device) -> TreeAttention:
        return block_attention.BlockAttention(tree) if block_attention.is_available() else PlainAttention(tree)

    def loading(self) -> AbstractContextManager[None]:
        """Engine and learner load side by side, and two full teams of threads would mostly wait for each other."""
        return threads(1)

    def tune(self, network: nn.Module, head: nn.Module | None, still_agrees: Callable[[], bool]) -> None:
        use_lean_layers(network, True)
        self.lean = still_agrees()
        use_lean_layers(network, self.lean)
        self.side_by_side = self.lean and add_every_gradient(network) and (head is None or head.bias is None)

    def plan_passes(
        self, cut: Cut, budget: int, logits_of: Callable[[list[int]], int] | None
    ) -> tuple[list[list[int]], Callable[[list[Pass]], None]]:
        if self.side_by_side and logits_of and torch.get_num_threads() > 1:
            parts = _paired(cut, budget)
            # A pass keeps its turn at the head for all its chunks of logits, which would hold up one beside it.
            if all(logits_of(part) <= 2 * self.chunk_logits for part in parts):
                return parts, run_side_by_side
        return super().plan_passes(cut, budget, logits_of)

    def in_order(self, what: object) -> AbstractContextManager[None]:
        return turn(what)

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return products.linear(inputs, weight, bias)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if total.dtype == right.dtype:
            products.add_product(total, left, right)
        else:
            super().add_product(total, left, right)

    @contextmanager
    def summing_gradient(self, weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor | None]]:
        if self.lean:  # straight to its `.grad`, as the lean layers do
            with turn(weight):
                yield gradient_of(weight), None
        else:
            with super().summing_gradient(weight, dtype) as tensors:
                yield tensors

    def release_memory(self) -> None:
        """Hand the holes in glibc's heap back to the system. Workers otherwise keep them for the next pass."""
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)


def _paired(cut: Cut, budget: int) -> list[list[int]]:
    """Micro-batches of about equal size, and an even number of them unless that repeats a long prefix."""
    fullest, tokens = cut(budget)
    for count in (len(fullest) + len(fullest) % 2, len(fullest)):
        least = bisect_left(range(budget), True, key=lambda size: len(cut(size)[0]) <= count)
        parts, total = cut(least)
        if total <= _MOST_REPEATED * tokens:
            return parts
    return fullest
