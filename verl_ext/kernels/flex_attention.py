"""Tree attention for GPUs: a block-sparse kernel that skips the blocks in which no node sees another.

The tree is padded to a power of two, and each size is compiled on its own. So there are few shapes, none of them is
short enough for torch's decoding kernel, and a pass gets the same kernel whatever ran before it.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from verl_ext.kernels.attention import AttentionOptions, Window
from verl_ext.kernels.compilation import run_compiled
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.kernels.transfers import to_device
from verl_ext.kernels.tree_attention import BLOCK

_FEWEST_NODES = 1024
# For very wide heads, such as Gemma 4's, torch's own tiles take more shared memory than a GPU has.
_SMALL_TILES: Any = {f"BLOCK_{name}": 16 for name in ("M", "N", "M1", "N1", "M2", "N2")} | {"num_stages": 1}


def padded_size(nodes: int) -> int:
    """Round up to a power of two."""
    return max(_FEWEST_NODES, 1 << (nodes - 1).bit_length())


class FlexAttention:
    """Attention within one prefix tree, through torch's `flex_attention`.

    It builds one block mask for each window size.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._masks: dict[Window | None, BlockMask] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        window = self._tree.effective_window(options.window)
        if window not in self._masks:
            self._masks[window] = block_mask(self._tree, window, self._device)
        nodes = query.shape[2]
        parts = [_padded(part, padded_size(nodes)) for part in (query, key, value)]
        output, log_sum = run_compiled(_attend, *parts, self._masks[window], options.scale, options.softcap)
        output = output[:, :, :nodes]
        if options.sinks is not None:  # a sink has no value, so it only scales the output down
            output = output * torch.sigmoid(log_sum[:, :, :nodes] - options.sinks[:, None])[..., None].to(output.dtype)
        return output.transpose(1, 2)


def _padded(part: Tensor, size: int) -> Tensor:
    """Turn [1, heads, nodes, width] into [1, size, heads, width], with zeros for the added nodes.

    Any change of strides or of `requires_grad` would cause a new compilation. So the result is always contiguous and,
    in a training pass on a GPU, requires a gradient even if `part` comes from frozen layers.
    """
    padded = F.pad(part.transpose(1, 2), (0, 0, 0, 0, 0, size - part.shape[2])).contiguous()
    return padded.requires_grad_(torch.is_grad_enabled() and padded.is_cuda) if padded.is_leaf else padded


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The function that is compiled. Its inputs are [1, nodes, heads, width].

    It returns the output as [1, heads, nodes, width], and the scores' log-sum-exp as [1, heads, nodes].
    """

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert softcap
        return torch.tanh(score / softcap) * softcap

    output, auxiliary = flex_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        capped if softcap else None,
        mask,
        scale,
        enable_gqa=True,
        kernel_options=_SMALL_TILES if query.shape[-1] > 256 else None,
        return_aux=AuxRequest(lse=True),
    )
    assert auxiliary.lse is not None
    return output, auxiliary.lse


def block_mask(tree: PrefixTree, window: Window | None, device: torch.device) -> BlockMask:
    """Return the tree's mask in the form that `flex_attention` takes. A padding node sees only itself.

    Each pair of a query block and a key block is skipped, full or partial, and only a partial one evaluates `visible`.
    The pairs are classified by each block's smallest and largest values, without a mask over all nodes.
    """
    nodes = len(tree.tokens)
    size = padded_size(nodes)
    subtree_ends = np.append(tree.subtree_end, np.arange(nodes, size) + 1)
    positions = np.pad(tree.positions, (0, size - nodes))
    window_starts = window.earliest(positions) if window else np.zeros_like(positions)
    last_seen = np.arange(size) if tree.last_seen is None else np.append(tree.last_seen, np.arange(nodes, size))
    # These four are [blocks, BLOCK].
    end, position, first, last = (
        part.reshape(-1, BLOCK) for part in (subtree_ends, positions, window_starts, last_seen)
    )
    key_start = np.arange(0, size, BLOCK)
    query_start = key_start[:, None]
    # These two are [query blocks, key blocks], and apply the three conditions of `visible` to whole blocks.
    needed = (key_start <= last.max(1)[:, None]) & (query_start < end.max(1))
    needed &= position.max(1) >= first.min(1)[:, None]
    full = (key_start < query_start) & (query_start + BLOCK <= end.min(1)) & (position.min(1) >= first.max(1)[:, None])

    def tensor(values: np.ndarray) -> Tensor:
        return to_device(values.astype(np.int32), device)

    def counts_and_indices(chosen: np.ndarray) -> tuple[Tensor, Tensor]:
        """For each query block, return the number of chosen key blocks, and all indices with the chosen first."""
        return tensor(chosen.sum(1)[None, None]), tensor(np.argsort(~chosen, kind="stable")[None, None])

    end_of, position_of, first_seen_by, last_seen_by = map(tensor, (subtree_ends, positions, window_starts, last_seen))

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= last_seen_by[query]) & (query < end_of[key]) & (position_of[key] >= first_seen_by[query])

    return BlockMask.from_kv_blocks(
        *counts_and_indices(needed & ~full), *counts_and_indices(full), BLOCK_SIZE=BLOCK, mask_mod=visible
    )
