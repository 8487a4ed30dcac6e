"""The device-specific operations of the learner, in their default form, which GPUs use."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.kernels.tree_attention import TreeAttention

Pass = Callable[[], None]
"""One micro-batch's forward pass and, in training, its backward pass."""
Cut = Callable[[int], tuple[list[list[int]], int]]
"""A function that takes a token budget, and returns micro-batches as lists of indices, with their total tokens."""


class Kernels:
    """The operations that the learner leaves to its device.

    `CpuKernels` overrides them with versions tuned for CPUs.
    """

    fuses_head = True
    """Whether `FusedHead` scores the targets. The next two limits then apply only to reductions of whole rows."""
    max_logits_per_chunk = 1 << 27
    """How many logits (rows times vocabulary) the output layer computes at once, at most. This bounds the memory."""
    max_logits_per_block = 1 << 27
    """How many of a chunk's logits one softmax takes, at most. By default it takes the whole chunk."""

    def attention(self, tree: PrefixTree, device: torch.device) -> TreeAttention:
        """Return the attention function for a micro-batch that is packed as this tree."""
        from verl_ext.kernels.flex_attention import FlexAttention

        return FlexAttention(tree, device)

    def loading(self) -> AbstractContextManager[None]:
        """Return a context in which to load and probe a model."""
        return nullcontext()

    def tune(self, network: nn.Module, head: nn.Module | None, still_agrees: Callable[[], bool]) -> None:
        """Put faster layers into an unsharded float32 network, if `still_agrees` finds the results unchanged.

        `head` is the network's output layer, or None for a critic.
        """

    def rounds_for(self, network: nn.Module) -> bool:
        """Return whether `round_matmuls` can run this network in bfloat16, so that FSDP need not cast its weights."""
        return False

    def round_matmuls(self, network: nn.Module) -> bool:
        """After `tune`, have the network round its weights and its matmuls to bfloat16. Return whether it now does."""
        return False

    def constant_weights(self) -> AbstractContextManager[None]:
        """Return a context within which no weight changes, so that passes may share copies of the weights."""
        return nullcontext()

    def plan_passes(
        self, cut: Cut, budget: int, logits_of: Callable[[list[int]], int] | None
    ) -> tuple[list[list[int]], Callable[[list[Pass]], None]]:
        """Return the micro-batches, and the function that runs their passes.

        `budget` is the most tokens of a micro-batch. `logits_of` counts a micro-batch's logits, and is None if passes
        must not run concurrently.
        """
        return cut(budget)[0], run_in_order

    def in_order(self, section: object) -> AbstractContextManager[None]:
        """Return a critical section that concurrent passes enter in the order of their micro-batches."""
        return nullcontext()

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(inputs, weight, bias)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """Add `left @ right` to `total`, in place."""
        if total.dtype == right.dtype:
            total.addmm_(left, right)
        elif total.is_cuda:  # cuBLAS adds to the float32 total itself, with no rounded copy of it
            torch.addmm(total, left.to(right.dtype), right, out_dtype=total.dtype, out=total)
        else:
            total += left.to(right.dtype) @ right

    @contextmanager
    def gradient_accumulator(self, weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield a tensor in which a backward pass sums the weight's gradient, and what it must then return to autograd.

        Here both are one new tensor. An override may yield `weight.grad` and None, which saves that memory.
        """
        accumulator = torch.zeros_like(weight, dtype=dtype)
        yield accumulator, accumulator

    def release_memory(self) -> None:
        """Free cached memory, because an engine on the same device is about to need it."""
        torch.cuda.empty_cache()


def run_in_order(passes: list[Pass], /) -> None:
    for one_pass in passes:
        one_pass()
