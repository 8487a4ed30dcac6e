"""Sequence parallelism, after Ulysses (Jacobs et al., 2023): each rank of a group holds a slice of a micro-batch.

Around attention the ranks exchange their slices, so that each has all tokens and some heads.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from verl_ext.kernels.attention import AttentionOptions


@dataclass(frozen=True)
class SequenceSplit:
    """One rank's place in a sequence-parallel group.

    All its methods but `local_slice` are collectives in that group.
    """

    group: Any
    size: int
    index: int

    def local_slice(self, count: int) -> slice:
        """Return this rank's part of `count` items. The group's size must divide `count`."""
        return slice(self.index * count // self.size, (self.index + 1) * count // self.size)

    def attend(
        self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Compute attention for this rank's tokens.

        The inputs are [1, heads, tokens, width], and the result is [1, tokens, heads, width].
        """
        heads, key_heads = query.shape[1], key.shape[1]
        padding = -heads % self.size
        if key_heads % self.size:
            copies = self.size // key_heads if self.size % key_heads == 0 and not padding else heads // key_heads
            key, value = (part[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for part in (key, value))
        if padding:
            query, key, value = (F.pad(part, (0, 0, 0, 0, 0, padding)) for part in (query, key, value))
        if options.sinks is not None:
            options = replace(options, sinks=F.pad(options.sinks, (0, padding))[self.local_slice(heads + padding)])
        output = attention(*map(self._by_heads, (query, key, value)), options)
        output = _Exchange.apply(output[0].unflatten(0, (self.size, -1)), self.group)
        return output.transpose(0, 1).flatten(1, 2)[None, :, :heads].contiguous()

    def all_gather(self, hidden: Tensor) -> Tensor:
        """Join the hidden states of all ranks' tokens. Both the input and the result are [1, tokens, width]."""
        return _Exchange.apply(hidden.expand(self.size, -1, -1), self.group).flatten(0, 1)[None]

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sum over the ranks.

        Each then computes the same loss from the sum, and takes the gradient of its own term only.
        """
        total = values.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (values - values.detach())

    def _by_heads(self, part: Tensor) -> Tensor:
        by_rank = part[0].unflatten(0, (self.size, -1)).transpose(1, 2)
        return _Exchange.apply(by_rank, self.group).flatten(0, 1)[None].transpose(1, 2)


class _Exchange(torch.autograd.Function):
    """An all-to-all with a gradient: row r goes to rank r, and row r of the result comes from rank r."""

    @staticmethod
    def forward(context: Any, rows: Tensor, group: Any) -> Tensor:
        context.group, rows = group, rows.contiguous()
        dist.all_to_all_single(received := torch.empty_like(rows), rows, group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, context.group), None
