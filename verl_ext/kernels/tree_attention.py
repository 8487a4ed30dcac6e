"""Attention within a prefix tree, with neither a mask nor a score matrix over the whole micro-batch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from verl_ext.kernels.attention import AttentionOptions, Window, additive_mask
from verl_ext.kernels.prefix_tree import Block, PrefixTree

TreeAttention = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""A function from queries, keys and values as [1, heads, nodes, width] to outputs as [1, nodes, heads, width]."""

BLOCK = 128
"""The number of nodes in a block of queries."""


class PlainAttention:
    """The reference implementation: one block of nodes at a time, through autograd, with activation checkpointing."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._blocks: dict[Window | None, list[Block]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        def attend(block: Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, visible = (torch.from_numpy(part).to(query.device) for part in (block.keys, block.visible))
            key, value = key.index_select(2, keys), value.index_select(2, keys)
            return options.attend(query, key, value, additive_mask(visible, query.dtype))

        if options.window not in self._blocks:
            self._blocks[options.window] = list(self._tree.blocks(BLOCK, options.window))
        outputs = [
            checkpoint(attend, block, queries, key, value, use_reentrant=False, preserve_rng_state=False)
            for block, queries in zip(self._blocks[options.window], query.split(BLOCK, 2), strict=True)
        ]
        return torch.cat(outputs, 2).transpose(1, 2).contiguous()
