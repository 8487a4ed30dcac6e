"""The learner's kernels on a CPU."""

import ctypes
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from torch import Tensor, nn

from verl_ext.kernels.base import Cut, Kernels, Pass
from verl_ext.kernels.cpu import block_attention
from verl_ext.kernels.cpu.fused_layers import all_parameters_fused, gradient_of, use_fused_layers
from verl_ext.kernels.cpu.paired_passes import run_in_pairs, turn
from verl_ext.kernels.cpu.precision import Bfloat16Precision, Precision
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.kernels.threads import threads
from verl_ext.kernels.tree_attention import TreeAttention

# Splitting a micro-batch repeats its shared prefixes. Running two at once is about 15% faster, so a split pays as long
# as the tokens grow by less than this factor.
_MAX_TOKEN_GROWTH = 1.15


class CpuKernels(Kernels):
    """The `Kernels` of a CPU learner: tiled attention, fused layers, and two micro-batches at a time."""

    fuses_head = False
    max_logits_per_chunk = 1 << 25
    max_logits_per_block = 1 << 19  # small enough that a softmax stays in the processor's cache
    uses_fused_layers = False
    """Whether the fused layers of `fused_layers.py` are in use."""
    runs_passes_in_pairs = False
    """Whether two micro-batches may run at once."""
    _precision = Precision()

    def attention(self, tree: PrefixTree, device: torch.device) -> TreeAttention:
        return block_attention.BlockAttention(tree)

    def loading(self) -> AbstractContextManager[None]:
        """Load on one thread. Engine and learner load at the same time, and two full thread pools would contend."""
        return threads(1)

    def tune(self, network: nn.Module, head: nn.Module | None, still_agrees: Callable[[], bool]) -> None:
        use_fused_layers(network, self._precision)
        self.uses_fused_layers = still_agrees()
        use_fused_layers(network, self._precision if self.uses_fused_layers else None)
        # The gradient of the output layer's bias goes through autograd, which would add it in no fixed order.
        self.runs_passes_in_pairs = (
            self.uses_fused_layers and all_parameters_fused(network) and (head is None or head.bias is None)
        )

    def rounds_for(self, network: nn.Module) -> bool:
        return all_parameters_fused(network, frozen_too=True)

    def round_matmuls(self, network: nn.Module) -> bool:
        if self.uses_fused_layers:
            self._precision = Bfloat16Precision()
            use_fused_layers(network, self._precision)
        return self.uses_fused_layers

    def constant_weights(self) -> AbstractContextManager[None]:
        return self._precision.constant_weights()

    def plan_passes(
        self, cut: Cut, budget: int, logits_of: Callable[[list[int]], int] | None
    ) -> tuple[list[list[int]], Callable[[list[Pass]], None]]:
        if self.runs_passes_in_pairs and logits_of and torch.get_num_threads() > 1:
            parts = _cut_for_pairs(cut, budget)
            # A pass holds its turn at the output head through all its chunks of logits. With many chunks, the other
            # pass would mostly wait.
            if all(logits_of(part) <= 2 * self.max_logits_per_chunk for part in parts):
                return parts, run_in_pairs
        return super().plan_passes(cut, budget, logits_of)

    def in_order(self, section: object) -> AbstractContextManager[None]:
        return turn(section)

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._precision.linear(inputs, weight, bias)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if total.dtype == right.dtype:
            self._precision.add_matmul(total, left, right)
        else:
            super().add_matmul(total, left, right)

    @contextmanager
    def gradient_accumulator(self, weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor | None]]:
        if self.uses_fused_layers:  # add directly to `.grad`, as the fused layers do
            with turn(weight):
                yield gradient_of(weight), None
        else:
            with super().gradient_accumulator(weight, dtype) as tensors:
                yield tensors

    def release_memory(self) -> None:
        """Return the free parts of glibc's heap to the system. Otherwise a worker keeps them for its next pass."""
        with suppress(AttributeError):  # the C library is not glibc
            ctypes.CDLL(None).malloc_trim(0)


def _cut_for_pairs(cut: Cut, budget: int) -> list[list[int]]:
    """Cut micro-batches of about equal size, so that two which run at once end together.

    Their number is made even, unless the extra cut would repeat a long prefix.
    """
    fewest, tokens = cut(budget)
    for count in (len(fewest) + len(fewest) % 2, len(fewest)):
        # The smallest budget that needs no more than `count` micro-batches makes the most even ones.
        smallest_budget = bisect_left(range(budget), True, key=lambda size: len(cut(size)[0]) <= count)
        parts, total = cut(smallest_budget)
        if total <= _MAX_TOKEN_GROWTH * tokens:
            return parts
    return fewest
