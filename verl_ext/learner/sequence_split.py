"""Sequence parallelism, after Ulysses (Jacobs et al., 2023): each rank of a group holds a slice of a micro-batch.

Around attention the ranks exchange their slices, so that each has all tokens and some heads.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from verl_ext.kernels.attention import AttentionOptions
from verl_ext.learner.all_to_all import all_to_all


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
        padding = -heads % self.size  # heads of zeros, added so that each rank gets equally many
        if key_heads % self.size:  # the key heads do not divide among the ranks, so they are repeated
            one_per_rank = self.size % key_heads == 0 and not padding  # otherwise, one for each query head
            copies = self.size // key_heads if one_per_rank else heads // key_heads
            key, value = (part[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for part in (key, value))
        if padding:
            query, key, value = (F.pad(part, (0, 0, 0, 0, 0, padding)) for part in (query, key, value))
        if options.sinks is not None:
            options = replace(options, sinks=F.pad(options.sinks, (0, padding))[self.local_slice(heads + padding)])
        output = attention(*map(self._by_heads, (query, key, value)), options)
        # Exchange back, from all tokens of this rank's heads to all heads of this rank's tokens.
        output = all_to_all(output[0].unflatten(0, (self.size, -1)), self.group)
        return output.transpose(0, 1).flatten(1, 2)[None, :, :heads].contiguous()

    def all_gather(self, hidden: Tensor) -> Tensor:
        """Join the hidden states of all ranks' tokens. Both the input and the result are [1, tokens, width]."""
        return all_to_all(hidden.expand(self.size, -1, -1), self.group).flatten(0, 1)[None]

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sum over the ranks.

        Every rank then computes the same loss from the sum, and gets the gradient of its own term only.
        """
        total = values.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (values - values.detach())  # the value of `total`, with the gradient of `values`

    def _by_heads(self, part: Tensor) -> Tensor:
        """Exchange [1, all heads, this rank's tokens, width] for [1, this rank's heads, all tokens, width]."""
        by_rank = part[0].unflatten(0, (self.size, -1)).transpose(1, 2)
        return all_to_all(by_rank, self.group).flatten(0, 1)[None].transpose(1, 2)
