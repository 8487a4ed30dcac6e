"""What the learner asks of a device, and the plain answers, which are those for GPUs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.kernels.tree_attention import TreeAttention

Pass = Callable[[], None]
Cut = Callable[[int], tuple[list[list[int]], int]]
"""From a budget of tokens to micro-batches of indices, and the tokens that they come to."""


class Kernels:
    chunk_logits = 1 << 27
    """Logits that exist at once."""
    block_logits = 1 << 27
    """Logits that one softmax takes."""

    def attention(self, tree: PrefixTree, device: torch.device) -> TreeAttention:
        from verl_ext.kernels.flex_attention import FlexAttention

        return FlexAttention(tree, device)

    def loading(self) -> AbstractContextManager[None]:
        """For the time in which a model is loaded and probed."""
        return nullcontext()

    def tune(self, network: nn.Module, head: nn.Module | None, still_agrees: Callable[[], bool]) -> None:
        """Put quicker layers into an unsharded float32 network, where they give the same results."""

    def plan_passes(
        self, cut: Cut, budget: int, logits_of: Callable[[list[int]], int] | None
    ) -> tuple[list[list[int]], Callable[[list[Pass]], None]]:
        """Return the micro-batches, and what runs their passes. `logits_of` is None unless they are packed."""
        return cut(budget)[0], run_in_order

    def in_order(self, what: object) -> AbstractContextManager[None]:
        """For a part of a pass that must come after the same part of the pass before."""
        return nullcontext()

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(inputs, weight, bias)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if total.dtype == right.dtype:
            total.addmm_(left, right)
        else:
            total += left.to(right.dtype) @ right

    @contextmanager
    def summing_gradient(self, weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield a tensor to add the weight's gradient to, and what autograd is then to be given."""
        total = torch.zeros_like(weight, dtype=dtype)
        yield total, total

    def release_memory(self) -> None:
        """An engine on the same device is about to want it."""
        torch.cuda.empty_cache()


def run_in_order(passes: list[Pass], /) -> None:
    for one_pass in passes:
        one_pass()
