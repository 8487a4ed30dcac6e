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
_MIN_TOKENS_TO_HALVE = 1024  # see `_gradients_in_halves`
_NO_DROPOUT = 0.0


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
    keys, or an image's tokens look ahead, the tree is cut into fixed blocks with explicit masks instead.
    """

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._plain = PlainAttention(tree)
        self._tiles: dict[Window | None, _Tiles] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.softcap:  # the flash kernel cannot apply a soft cap
            return self._plain(query, key, value, options)
        parts = (part.transpose(1, 2).contiguous() for part in (query, key, value))
        return _TiledAttention.apply(*parts, options.sinks, self.pieces(options.window), options.scale)

    def pieces(self, window: Window | None) -> _Tiles:
        """Return the tiles for a window. They are cached, because all layers with that window use the same ones."""
        if window not in self._tiles:
            if self._tree.effective_window(window) or self._tree.last_seen is not None:
                masked = [_Tile.of(block) for block in self._tree.blocks(BLOCK, window)]
                self._tiles[window] = _Tiles(primary=masked, ancestral=[])
            else:
                self._tiles[window] = _tiles_by_branch(self._tree)
        return self._tiles[window]


def _tiles_by_branch(tree: PrefixTree) -> _Tiles:
    bundles: list[list[Branch]] = []
    for branch in tree.branches:
        if not bundles or branch.stop - bundles[-1][0].start > _BUNDLE_TOKENS:
            bundles.append([])
        bundles[-1].append(branch)
    tiles = _Tiles(primary=[], ancestral=[])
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
    """Select a tile's queries, keys and values, as [1, heads, nodes, width], which the kernel takes."""
    parts = query[:, tile.queries], key.index_select(1, tile.keys), value.index_select(1, tile.keys)
    return [part.transpose(1, 2) for part in parts]


def _gradients(tensors: list[Tensor], causal: bool, mask: Tensor | None, scale: float) -> list[Tensor]:
    """Return one tile's gradients for query, key and value.

    `tensors` are the output's gradient, query, key, value, output and log-sum-exp, each [batch, heads, nodes, ...]. The
    kernel gives each thread whole key heads, so some threads idle if the heads do not divide evenly among them. In that
    case we make more units of work: a long causal tile is halved, or each query head gets a copy of its key head.
    """
    grad, query, key, value, output, log_sum = tensors
    batch, query_heads, length, _ = query.shape
    key_heads = key.shape[1]
    heads_per_key = query_heads // key_heads
    threads_would_idle = (batch * key_heads) % torch.get_num_threads() != 0
    if threads_would_idle and causal and batch == 1 and length >= _MIN_TOKENS_TO_HALVE:
        return _gradients_in_halves(tensors, scale)
    copies_key_heads = threads_would_idle and heads_per_key > 1 and length > _BUNDLE_TOKENS
    if copies_key_heads:
        key, value = key.repeat_interleave(heads_per_key, 1), value.repeat_interleave(heads_per_key, 1)
    grad_query, *grad_key_value = flash_attention_backward(
        grad, query, key, value, output, log_sum, _NO_DROPOUT, causal, attn_mask=mask, scale=scale
    )
    if copies_key_heads:
        grad_key_value = [part.unflatten(1, (-1, heads_per_key)).sum(2) for part in grad_key_value]
    return [grad_query, *grad_key_value]


def _gradients_in_halves(tensors: list[Tensor], scale: float) -> list[Tensor]:
    """Compute a causal tile's gradients as two calls with a batch of two, so that two threads have equal work.

    The first call takes the triangles A and B of the causal mask, and the second the rectangles C and D:

        A              rows are queries, and columns are keys
        A A
        C C B
        D D B B
    """
    length = tensors[0].shape[2]

    def normalise_name(part: Tensor) -> Tensor:
        """Turn [1, heads, nodes, ...] into [2, heads, nodes / 2, ...]."""
        return part[0].unflatten(1, (2, -1)).transpose(0, 1)

    def unfold(part: Tensor) -> Tensor:
        return part.transpose(0, 1).flatten(1, 2)[None]

    def pad_nodes(part: Tensor) -> Tensor:
        """Pad to a multiple of 4 nodes, to fold twice. Padding has no gradient, and no real query attends to it."""
        width_padding = (0, 0) if part.dim() == 4 else ()  # the log-sum-exp has no width
        return F.pad(part, (*width_padding, 0, -length % 4))

    halves = [normalise_name(pad_nodes(part)) for part in tensors]
    grad_query, *grad_key_value = _gradients(halves, causal=True, mask=None, scale=scale)
    # C and D split the second half's queries between them, and both take the first half's keys and values.
    rectangles = [normalise_name(part[1:]) for part in halves]
    key_and_value = slice(2, 4)
    rectangles[key_and_value] = [part[:1].expand_as(part) for part in halves[key_and_value]]
    extra_grad_query, *extra_grad_key_value = _gradients(rectangles, causal=False, mask=None, scale=scale)
    grad_query[1:] += unfold(extra_grad_query)
    for part, extra in zip(grad_key_value, extra_grad_key_value, strict=True):
        part[0] += extra.sum(0)
    return [unfold(part)[:, :, :length] for part in (grad_query, *grad_key_value)]


class _TiledAttention(torch.autograd.Function):
    """Tiled attention. Tensors are [1, nodes, heads, width], and `log_sum`, the scores' log-sum-exp, has no width.

    The backward pass gathers each tile's keys again, so no more is saved for it than plain attention saves.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tiles: _Tiles, scale: float
    ) -> Tensor:
        def attend(tile: _Tile) -> list[Tensor]:
            mask = tile.mask(query.dtype)
            results = flash_attention(
                *_operands(tile, query, key, value), _NO_DROPOUT, tile.causal, attn_mask=mask, scale=scale
            )
            return [result.transpose(1, 2) for result in results]

        output, log_sum = (torch.cat(parts, dim=1) for parts in zip(*map(attend, tiles.primary), strict=True))
        for tile in tiles.ancestral:
            extra, extra_log_sum = attend(tile)
            merged = torch.logaddexp(log_sum[:, tile.queries], extra_log_sum)
            # The two outputs are averaged, each weighted by its share of the merged softmax's denominator.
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
        # With p = exp(sink - log_sum) as the sink's attention weight, d output / d sink = -p * output.
        grad_sinks = None if sinks is None else -((sinks - log_sum).exp() * (grad * output).sum(-1)).sum((0, 1))
        return grad_query, grad_key, grad_value, grad_sinks, None, None
