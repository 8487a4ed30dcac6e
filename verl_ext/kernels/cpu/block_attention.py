"""Prefix-tree attention on a CPU, without a mask or a score matrix over the whole micro-batch.

The attention is split into tiles, each a run of queries against some of their keys. Each tile is one call of torch's
flash attention kernel, and a query's tiles are merged by their log-sum-exp, as in ring attention.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_ext.kernels.attention import AttentionOptions, Window, additive_mask
from verl_ext.kernels.cpu.internals import flash_attention, flash_attention_backward
from verl_ext.kernels.prefix_tree import Block, Branch, PrefixTree
from verl_ext.kernels.tree_attention import BLOCK, PlainAttention

# Short branches are bundled into one masked call of up to this many tokens, because a call's overhead would exceed
# their arithmetic.
_BUNDLE_TOKENS = 96
_MIN_TOKENS_TO_HALVE = 1024


class _Tile(NamedTuple):
    """One kernel call: a run of queries, the indices of the keys that they attend to, and an optional mask."""

    queries: slice
    keys: Tensor
    causal: bool = False
    visible: Tensor | None = None

    @classmethod
    def of(cls, block: Block) -> "_Tile":
        return cls(block.queries, torch.from_numpy(block.keys), visible=torch.from_numpy(block.visible))

    def mask(self, dtype: torch.dtype) -> Tensor | None:
        return None if self.visible is None else additive_mask(self.visible, dtype)


class _Tiles(NamedTuple):
    """All the tiles of one prefix tree."""

    primary: list[_Tile]
    """Tiles that cover each query exactly once, in order. They include each query's attention to itself."""
    ancestral: list[_Tile]
    """Further, unmasked tiles in which a long branch attends to its ancestors."""


class BlockAttention:
    """The `TreeAttention` of a CPU learner.

    Each branch attends causally to itself and without a mask to its ancestors. If a sliding window hides some of those
    keys, the tree is cut into fixed blocks with explicit masks instead.
    """

    def __init__(self, tree: PrefixTree) -> None:
        self._tree, self._plain, self._tiles = tree, PlainAttention(tree), dict[Window | None, _Tiles]()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.softcap:  # the flash kernel cannot apply a soft cap
            return self._plain(query, key, value, options)
        parts = (part.transpose(1, 2).contiguous() for part in (query, key, value))
        return _TiledAttention.apply(*parts, options.sinks, self.pieces(options.window), options.scale)

    def pieces(self, window: Window | None) -> _Tiles:
        """Return the tiles for a window. They are cached, because all layers with that window use the same ones."""
        if window not in self._tiles:
            if self._tree.narrowing(window):
                self._tiles[window] = _Tiles(list(map(_Tile.of, self._tree.blocks(BLOCK, window))), [])
            else:
                self._tiles[window] = _tiles_by_branch(self._tree)
        return self._tiles[window]


def _tiles_by_branch(tree: PrefixTree) -> _Tiles:
    bundles: list[list[Branch]] = []
    for branch in tree.branches:
        if not bundles or branch.stop - bundles[-1][0].start > _BUNDLE_TOKENS:
            bundles.append([])
        bundles[-1].append(branch)
    tiles = _Tiles([], [])
    for bundle in bundles:
        start, stop, ancestors = bundle[0].start, bundle[-1].stop, bundle[0].ancestors
        if len(bundle) > 1:
            tiles.primary.append(_Tile.of(tree.block(start, stop)))
            continue
        tiles.primary.append(_Tile(slice(start, stop), torch.arange(start, stop), causal=True))
        if len(ancestors):
            tiles.ancestral.append(_Tile(slice(start, stop), torch.from_numpy(ancestors)))
    return tiles


def _operands(tile: _Tile, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    parts = query[:, tile.queries], key.index_select(1, tile.keys), value.index_select(1, tile.keys)
    return [part.transpose(1, 2) for part in parts]


def _gradients(tensors: list[Tensor], causal: bool, mask: Tensor | None, scale: float) -> list[Tensor]:
    """Return one tile's gradients for query, key and value.

    `tensors` are the output's gradient, query, key, value, output and log-sum-exp, each [batch, heads, nodes, ...]. The
    kernel gives each thread whole key heads, so some threads idle if the heads do not divide evenly among them. In that
    case we make more units of work: a long causal tile is halved, or each query head gets a copy of its key head.
    """
    grad, query, key, value, *results = tensors
    uneven, heads_per_key = len(key) * key.shape[1] % torch.get_num_threads(), query.shape[1] // key.shape[1]
    if uneven and causal and len(query) == 1 and query.shape[2] >= _MIN_TOKENS_TO_HALVE:
        return _gradients_in_halves(tensors, scale)
    if repeated := uneven and heads_per_key > 1 and query.shape[2] > _BUNDLE_TOKENS:
        key, value = key.repeat_interleave(heads_per_key, 1), value.repeat_interleave(heads_per_key, 1)
    grad_query, *grad_key_value = flash_attention_backward(
        grad, query, key, value, *results, 0.0, causal, attn_mask=mask, scale=scale
    )
    return [
        grad_query,
        *(part.unflatten(1, (-1, heads_per_key)).sum(2) if repeated else part for part in grad_key_value),
    ]


def _gradients_in_halves(tensors: list[Tensor], scale: float) -> list[Tensor]:
    """Compute a causal tile's gradients as two calls with a batch of two, so that two threads have equal work.

    The causal triangle is two smaller triangles, which make the first call, and a square, whose upper and lower halves
    make the second.
    """

    def fold(part: Tensor) -> Tensor:
        return part[0].unflatten(1, (2, -1)).transpose(0, 1)

    def unfold(part: Tensor) -> Tensor:
        return part.transpose(0, 1).flatten(1, 2)[None]

    # The length is padded to a multiple of 4. Padding has no gradient, and no real query attends to it.
    length = tensors[0].shape[2]
    halves = [fold(F.pad(part, (0, 0) * (part.dim() - 3) + (0, -length % 4))) for part in tensors]
    grad_query, *grad_key_value = _gradients(halves, True, None, scale)
    rectangles = [fold(part[1:]) for part in halves]
    rectangles[2:4] = [part[:1].expand_as(part) for part in halves[2:4]]
    square_grad_query, *square_grad_key_value = _gradients(rectangles, False, None, scale)
    grad_query[1:] += unfold(square_grad_query)
    for part, more in zip(grad_key_value, square_grad_key_value, strict=True):
        part[0] += more.sum(0)
    return [unfold(part)[:, :, :length] for part in (grad_query, *grad_key_value)]


class _TiledAttention(torch.autograd.Function):
    """Tiled attention as an autograd function. Tensors are [1, nodes, heads, head size].

    The backward pass gathers each tile's keys again, so no more is saved for it than plain attention saves.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tiles: _Tiles, scale: float
    ) -> Tensor:
        def attend(tile: _Tile) -> list[Tensor]:
            mask = tile.mask(query.dtype)
            results = flash_attention(
                *_operands(tile, query, key, value), 0.0, tile.causal, attn_mask=mask, scale=scale
            )
            return [result.transpose(1, 2) for result in results]

        output, log_sum = (torch.cat(parts, dim=1) for parts in zip(*map(attend, tiles.primary), strict=True))
        for tile in tiles.ancestral:
            extra, extra_log_sum = attend(tile)
            merged = torch.logaddexp(log_sum[:, tile.queries], extra_log_sum)
            output[:, tile.queries].lerp_(extra, (extra_log_sum - merged).exp()[..., None].to(extra.dtype))
            log_sum[:, tile.queries] = merged
        if sinks is not None:  # an attention sink acts as one more key, whose value is zero
            output *= (log_sum - sinks).sigmoid()[..., None].to(output.dtype)
            log_sum = torch.logaddexp(log_sum, sinks.to(log_sum.dtype))
        ctx.save_for_backward(query, key, value, sinks, output, log_sum)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_sum = ctx.saved_tensors
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        for tile in ctx.tiles.primary + ctx.tiles.ancestral:
            tile_grad, *results = (part[:, tile.queries].transpose(1, 2) for part in (grad, output, log_sum))
            tensors = [tile_grad, *_operands(tile, query, key, value), *results]
            grads = _gradients(tensors, tile.causal, tile.mask(query.dtype), ctx.scale)
            grad_query[:, tile.queries] += grads[0].transpose(1, 2)
            grad_key[0].index_add_(0, tile.keys, grads[1][0].transpose(0, 1))
            grad_value[0].index_add_(0, tile.keys, grads[2][0].transpose(0, 1))
        grad_sinks = None if sinks is None else -((sinks - log_sum).exp() * (grad * output).sum(-1)).sum((0, 1))
        return grad_query, grad_key, grad_value, grad_sinks, None, None
