"""Expert parallelism: each rank of a group runs some of a layer's experts, and tokens travel to their experts and back.

A group is a run of consecutive ranks, so that its tokens stay within a node. The ranks that have the same place in
their groups run the same experts, and FSDP shards those over them.

Each rank stores the very experts that plain FSDP would give it, so checkpoints and weight transfer need not know of
any of this. With 8 experts on 4 ranks in groups of 2:

    rank    0        1        2        3
    stores  0 1      2 3      4 5      6 7
    runs    0 1 4 5  2 3 6 7  0 1 4 5  2 3 6 7

If the ranks do not divide the experts, the last ones are filled up with experts of zeros, which get no tokens.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from verl_ext.learner.all_to_all import all_to_all

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""An experts layer's `forward`. It takes [tokens, hidden], and each token's experts and their weights."""


@dataclass(frozen=True)
class ExpertSplit:
    """One rank's place in an expert-parallel group."""

    group: Any
    size: int
    index: int
    shards: int
    """How many ranks hold one copy of the model between them."""
    mesh: DeviceMesh
    """The ranks that run the same experts as this one."""

    def divide(self, layer: nn.Module) -> None:
        """Leave an experts layer with only the experts that this rank runs, and make it exchange its tokens."""
        per_shard = math.ceil(layer.num_experts / self.shards)  # type: ignore[operator]
        stored_here = range(self.index, self.shards, self.size)  # the shards that FSDP gathers on this rank
        for parameter in layer.parameters():
            stack = parameter.data
            parameter.data = stack.new_zeros(len(stored_here) * per_shard, *stack.shape[1:])
            for place, shard in zip(parameter.data.split(per_shard), stored_here, strict=True):
                experts = stack[shard * per_shard : (shard + 1) * per_shard]
                place[: len(experts)] = experts
        layer.num_experts = len(stored_here) * per_shard  # type: ignore[assignment]
        layer.forward = partial(self._forward, layer.forward, per_shard)

    def _forward(
        self, run_experts: RunExperts, per_shard: int, hidden: Tensor, choices: Tensor, weights: Tensor
    ) -> Tensor:
        """Replace the `forward` of an experts layer. This is a collective, also in the backward pass."""
        top_k, local_count = choices.shape[-1], self.shards // self.size * per_shard
        # Number the experts rank by rank, so that sorting the (token, expert) pairs puts them in the order of sending.
        shard, row = choices.flatten() // per_shard, choices.flatten() % per_shard
        places = shard % self.size * local_count + shard // self.size * per_shard + row
        order = places.argsort(stable=True)
        counts = places.new_zeros(self.size * local_count).scatter_add_(0, places, torch.ones_like(places))
        arriving_counts = all_to_all(counts, self.group)  # for each rank, its tokens for each of our experts
        sent, received = self._run_lengths(counts, arriving_counts, len(places))

        rows = all_to_all(hidden[order // top_k], self.group, sent, received)
        local_experts = torch.arange(local_count, device=rows.device).repeat(self.size)
        rows = _run_each(run_experts, rows, local_experts.repeat_interleave(arriving_counts, output_size=len(rows)))
        rows = all_to_all(rows, self.group, received, sent)

        by_token = rows[order.argsort()].view(len(hidden), top_k, -1)
        return (by_token * weights[..., None]).sum(1).to(hidden.dtype)

    def _run_lengths(self, counts: Tensor, arriving_counts: Tensor, pairs: int) -> list[list[int]]:
        """Return how many of its `pairs` this rank sends to each, and how many it gets. It waits for the device."""
        return torch.stack([counts, arriving_counts]).view(2, self.size, -1).sum(-1).tolist()


def _run_each(run_experts: RunExperts, rows: Tensor, experts: Tensor) -> Tensor:
    """Run each row through one expert, with a weight of 1."""
    if not len(rows):  # The experts still need a gradient, since FSDP reduces it with the other ranks'.
        return _run_each(run_experts, F.pad(rows, (0, 0, 0, 1)), F.pad(experts, (0, 1)))[:0]
    return run_experts(rows, experts[:, None], rows.new_ones(len(rows), 1))
