"""Attention within a prefix tree, without a mask or a score matrix over the whole pack."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from verl_ext.kernels.prefix_tree import PrefixTree

NAME = "verl_ext_tree"
TreeAttention = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]
"""From queries, keys and values as [1, heads, nodes, width], and a scale, to [1, nodes, heads, width]."""


class PlainAttention:
    """Each branch in a call of its own, through autograd."""

    def __init__(self, tree: PrefixTree) -> None:
        self._branches = tree.branches

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        outputs = []
        for start, stop, ancestors in self._branches:
            keys = torch.from_numpy(np.append(ancestors, np.arange(start, stop))).to(query.device)
            visible = keys <= keys[len(ancestors) :, None]
            own = query[:, :, start:stop], key[:, :, keys], value[:, :, keys]
            outputs.append(F.scaled_dot_product_attention(*own, visible, scale=scale, enable_gqa=True))
        return torch.cat(outputs, 2).transpose(1, 2)


class FlexAttention:
    """For GPUs: a block-sparse kernel that skips the blocks in which no node is an ancestor."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        size = len(tree.tokens)
        subtree_end = torch.from_numpy(np.pad(tree.subtree_end, (0, -size % 128))).to(device)

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < subtree_end[key])

        self._mask = _compiled(create_block_mask, device.type)(visible, None, None, size, size, device=device)
        self._attend = _compiled(flex_attention, device.type)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return self._attend(query, key, value, block_mask=self._mask, scale=scale, enable_gqa=True).transpose(1, 2)


@functools.cache
def _compiled(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True) if device_type == "cuda" else function


def _attention(
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    tree: TreeAttention,
    **options: Any,
) -> tuple[Tensor, None]:
    return tree(query, key, value, options.get("scaling")), None


AttentionInterface.register(NAME, _attention)
