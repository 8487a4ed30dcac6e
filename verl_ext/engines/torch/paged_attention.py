"""Batch-invariant attention over the slots of the prefix cache.

A kernel's rounding depends on the shapes that it is given, so here a token's position alone decides those shapes.
Queries are grouped in *tiles*. With `TILE` = 32, the prompt tokens at positions 0 to 31 form one tile, those at 32 to
63 the next, and so on, even if some of them are already cached. A sampled token is a tile of one.

`_GatheredCall` copies each tile's keys out of the cache, padded to a multiple of `TILE`, and runs tiles of one shape as
the items of a batch. With a float32 cache on CPU, sampled tokens take `_InPlaceCall` instead, which needs no copy.
On a GPU, all tokens take `_TritonCall`.

One layer's cache, `stored`, is [slots, 2, kv_heads, width]: for each slot, the keys and then the values.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from verl_ext.engines.torch import gpu
from verl_ext.engines.torch.invariant_operations import opaque
from verl_ext.kernels.attention import AttentionOptions, Window, additive_mask
from verl_ext.kernels.threads import threads

TILE = 32
# Query rows are padded to a multiple of this. Every thread's scratch space is then aligned alike, and rounds alike.
_QUERY_ROWS = 8
_GATHERED_TOKENS = 2048  # keys gathered at once: what fits a processor's cache


@dataclass(frozen=True)
class Tile:
    """Queries of one sequence that go through attention together: a block of prompt tokens, or one sampled token."""

    first_position: int
    rows: list[int]
    """For each query, its row in this forward pass, or -1 where there is none."""
    slots: np.ndarray
    """The cache slot of each token of its sequence."""
    last_seen: int = -1
    """Under two-way attention, the last position of the image to which all its queries belong. -1 for text.

    Text and each image get tiles of their own, so that what follows a text token cannot change its tile's shape.
    """

    def earliest(self, window: Window | None) -> int:
        """Return the first position that the tile's first query attends to."""
        return window.earliest(self.first_position) if window else 0

    def keys(self, window: Window | None) -> range:
        """Return the positions that the tile attends to, rounded out to whole tiles."""
        last = max(self.first_position, self.last_seen)
        return range(self.earliest(window) // TILE * TILE, (last // TILE + 1) * TILE)


class _GatheredCall:
    """One call of the attention kernel for tiles of one shape, whose keys and values are copied out of the cache."""

    def __init__(self, tiles: list[Tile], window: Window | None, dtype: torch.dtype) -> None:
        spans = [tile.keys(window) for tile in tiles]
        slots = np.empty((len(tiles), len(spans[0])), dtype=np.int64)
        for padded, tile, span in zip(slots, tiles, spans, strict=True):
            known = tile.slots[span.start : span.stop]
            padded[: len(known)] = known
            padded[len(known) :] = known[0]  # padding is masked, but an unwritten slot could hold NaN
        self.slots = torch.from_numpy(slots).flatten()
        rows = torch.tensor([tile.rows for tile in tiles])
        self.tile_count, self.tile_size = rows.shape
        self.query_rows = rows.flatten().clamp(min=0)  # a gap in a tile reads row 0; its output is dropped
        self.real_queries = (rows.flatten() >= 0).nonzero().flatten()
        self.output_rows = self.query_rows[self.real_queries]
        # The positions of the queries and of the keys, which broadcast to a mask of [tiles, 1, queries, keys].
        positions = np.add.outer([tile.first_position for tile in tiles], np.arange(self.tile_size))[:, None, :, None]
        keys = np.add.outer([span.start for span in spans], np.arange(len(spans[0])))[:, None, None]
        last_seen = np.maximum(positions, np.array([tile.last_seen for tile in tiles])[:, None, None, None])
        visible = (keys <= last_seen) & (keys >= (window.earliest(positions) if window else 0))
        self.mask = additive_mask(torch.from_numpy(visible), dtype)

    def attend(self, queries: Tensor, stored: Tensor, options: AttentionOptions) -> Tensor:
        """Take all of the pass's queries as [rows, heads, width], and return the outputs for `output_rows`."""
        _, heads, width = queries.shape
        kv_heads = stored.shape[2]
        # Each is [tiles, kv_heads, keys, width].
        keys, values = (
            stored.index_select(0, self.slots).view(self.tile_count, -1, 2, kv_heads, width).permute(2, 0, 3, 1, 4)
        )
        picked = queries.index_select(0, self.query_rows)
        if self.tile_size == 1 and options.is_plain_softmax:  # heads that share keys become rows of one matmul
            group_size = heads // kv_heads
            picked = F.pad(
                picked.view(self.tile_count, kv_heads, group_size, width), (0, 0, 0, -group_size % _QUERY_ROWS)
            )
            output = F.scaled_dot_product_attention(picked, keys, values, self.mask, scale=options.scale)
            return output[:, :, :group_size].reshape(-1, heads, width)
        picked = picked.view(self.tile_count, self.tile_size, heads, width).transpose(1, 2)
        output = options.attend(picked, keys, values, self.mask)
        return output.transpose(1, 2).reshape(-1, heads, width).index_select(0, self.real_queries)


def _padded_length(length: int) -> int:
    """Round up to a multiple of 16 below 256, of 32 below 512, and so on.

    16 floats fill the widest SIMD register. Eight sizes for each doubling leave a batch with few distinct lengths.
    """
    next_power_of_two = 1 << length.bit_length()
    padding = -length % max(16, next_power_of_two // 16)
    return length + padding


class _InPlaceCall:
    """Attention for single-query tiles of any length.

    It reads the cache in place, since copying would cost as much as the arithmetic. The cache is viewed as a table with
    a row for each slot, key or value, and head. A sparse matmul scores each query against only its own keys, and
    `embedding_bag` takes the weighted sum of the matching values.
    """

    def __init__(self, tiles: list[Tile], window: Window | None) -> None:
        tiles = sorted(tiles, key=lambda tile: tile.first_position - tile.earliest(window))
        self.output_rows = torch.tensor([tile.rows[0] for tile in tiles])
        self._slots = [tile.slots[tile.earliest(window) : tile.first_position + 1] for tile in tiles]
        self._patterns: dict[tuple[int, int], _Pattern] = {}

    def attend(self, queries: Tensor, stored: Tensor, options: AttentionOptions) -> Tensor:
        _, heads, width = queries.shape
        kv_heads = stored.shape[2]
        table = stored.view(-1, width)  # [slots * 2 * kv_heads, width]
        if (heads, kv_heads) not in self._patterns:
            self._patterns[heads, kv_heads] = _Pattern(self._slots, heads, kv_heads, len(table))
        pattern = self._patterns[heads, kv_heads]
        picked = queries.index_select(0, self.output_rows).view(-1, width)
        # weights = mask + scale * (query . key). With a soft cap or sinks, `options.weights` adds the mask later.
        pattern.weights.copy_(pattern.mask if options.is_plain_softmax else torch.zeros(()))
        torch.sparse.sampled_addmm(pattern.matrix, picked, table.T, alpha=options.scale, out=pattern.matrix)
        for block, mask in zip(pattern.blocks, pattern.masks, strict=True):
            if options.is_plain_softmax:
                torch.softmax(block, -1, out=block)
            else:
                block.copy_(options.weights(block, mask))
        sums, *_ = torch.embedding_bag(
            table[kv_heads:],  # a value lies `kv_heads` rows after its key
            pattern.key_rows,
            pattern.offsets,
            scale_grad_by_freq=False,
            mode=0,  # sum
            sparse=False,
            per_sample_weights=pattern.weights,
            include_last_offset=True,
        )
        return sums.view(-1, heads, width)


class _Pattern:
    """A CSR matrix of [queries * heads, table rows], with an entry wherever a query's head attends to a key.

    `slots` holds each query's cache slots, shortest first. `key_rows` and `offsets` are the matrix's column indices and
    row offsets, `weights` its values, and `mask` has -inf for the entries that are padding.
    """

    def __init__(self, slots: list[np.ndarray], heads: int, kv_heads: int, table_rows: int) -> None:
        kv_head = np.arange(heads)[:, None] // (heads // kv_heads)  # [heads, 1]: the KV head that each head reads
        key_rows, masks = [], []
        lengths = [_padded_length(len(query_slots)) for query_slots in slots]
        for length, group in groupby(slots, lambda query_slots: _padded_length(len(query_slots))):
            same_length = list(group)
            padded = np.empty((len(same_length), 1, length), dtype=np.int64)
            mask = np.zeros((len(same_length), heads, length), dtype=np.float32)
            for index, query_slots in enumerate(same_length):
                padded[index, 0, : len(query_slots)] = query_slots
                padded[index, 0, len(query_slots) :] = query_slots[0]
                mask[index, :, len(query_slots) :] = -np.inf
            key_rows.append(torch.from_numpy(padded * 2 * kv_heads + kv_head).flatten())
            masks.append(torch.from_numpy(mask)[:, :, None])
        self.key_rows = torch.cat(key_rows)
        self.mask = torch.cat([mask.flatten() for mask in masks])
        self.offsets = torch.from_numpy(np.append(0, np.repeat(lengths, heads).cumsum()))
        with warnings.catch_warnings(action="ignore"):  # torch warns that the layout is in beta
            self.matrix = torch.sparse_csr_tensor(
                self.offsets,
                self.key_rows,
                torch.empty_like(self.mask),
                (len(self.offsets) - 1, table_rows),
                check_invariants=False,  # the keys are ordered by position, and not by slot
            )
        self.weights = self.matrix.values()
        parts = self.weights.split([mask.numel() for mask in masks])
        self.masks = masks
        self.blocks = [part.view_as(mask) for part, mask in zip(parts, masks, strict=True)]
        """Views of `weights`, as [queries, heads, 1, keys] for each padded length."""


class _TritonCall:
    """Attention for all of a pass's rows in one kernel, which needs only each row's slots."""

    def __init__(self, tiles: list[Tile], window: Window | None, device: torch.device) -> None:
        tables = {id(tile.slots): tile.slots for tile in tiles}  # the tiles of a sequence share its table
        starts = dict(zip(tables, accumulate(map(len, tables.values()), initial=0), strict=False))
        queries = sorted(
            (row, starts[id(tile.slots)], position, max(position, tile.last_seen))
            for tile in tiles
            for position, row in enumerate(tile.rows, tile.first_position)
            if row >= 0
        )
        rows, table_starts, positions, last_seen = np.array(queries).T
        earliest = window.earliest(positions) if window else 0
        spans = np.stack([table_starts + earliest, table_starts + last_seen + 1], 1)
        self.output_rows, self._spans = (torch.from_numpy(np.ascontiguousarray(p)).to(device) for p in (rows, spans))
        self._slots = torch.from_numpy(np.concatenate(list(tables.values()))).to(device)

    def attend(self, queries: Tensor, stored: Tensor, options: AttentionOptions) -> Tensor:
        from verl_ext.engines.torch.gpu.attention import attend

        return attend(queries.index_select(0, self.output_rows), stored, self._slots, self._spans, options)


_Call = _GatheredCall | _InPlaceCall | _TritonCall


class PagedAttention:
    """Holds the KV cache of every layer, and computes attention over it. Call `prepare` before each forward pass."""

    def __init__(
        self,
        capacity: int,
        device: torch.device,
        dtype: torch.dtype,
        deterministic: bool,
        is_two_way: Callable[[Window | None], bool] = lambda _: False,
    ) -> None:
        """`is_two_way` says whether the layers with a window let an image's tokens see those that follow them."""
        self._is_two_way = is_two_way
        self._capacity, self._device, self._dtype, self._deterministic = capacity, device, dtype, deterministic
        self._stored: dict[torch.nn.Module, Tensor] = {}
        self.prepare([], [])

    def prepare(self, slots: list[int], tiles: list[Tile]) -> None:
        """Describe the next forward pass: the slot that each row writes, and the tiles that cover the rows."""
        self._written_slots = torch.tensor(slots, device=self._device)
        self._tiles = tiles
        self._calls: dict[tuple[Window | None, bool], list[_Call]] = {}
        """The results of `_plan` by its arguments, since most layers can share them."""

    def release_memory(self) -> None:
        self._stored.clear()

    @opaque
    def __call__(
        self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """`attend` for transformers: inputs are [1, heads, rows, width], the output [1, rows, heads, width]."""
        queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
        return self.attend(layer, queries.contiguous(), keys, values, options)[None]

    def attend(
        self, layer: torch.nn.Module, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Write the keys and values to the cache, and attend.

        Tensors are [rows, heads, width]; rows beyond the prepared ones are padding.
        """
        fresh = torch.stack([keys, values], dim=1)[: len(self._written_slots)]
        if layer not in self._stored:
            self._stored[layer] = fresh.new_empty(self._capacity, *fresh.shape[1:])
        stored = self._stored[layer].index_copy_(0, self._written_slots, fresh)
        # Soft caps and sinks need general matmuls, whose rounding depends on the number of tiles and threads.
        tile_by_tile = self._deterministic and not options.is_plain_softmax
        if (options.window, tile_by_tile) not in self._calls:
            self._calls[options.window, tile_by_tile] = self._plan(options.window, tile_by_tile)
        calls = self._calls[options.window, tile_by_tile]
        output = torch.zeros_like(queries)
        needs_one_thread = tile_by_tile and any(isinstance(call, _GatheredCall) for call in calls)
        with threads(1) if needs_one_thread else nullcontext():
            for call in calls:
                output.index_copy_(0, call.output_rows, call.attend(queries, stored, options))
        return output

    def _plan(self, window: Window | None, tile_by_tile: bool) -> list[_Call]:
        """Divide the pass's tiles among kernel calls."""
        tiles = self._tiles
        if not self._is_two_way(window):
            tiles = [replace(tile, last_seen=-1) if tile.last_seen >= 0 else tile for tile in tiles]
        if gpu.uses_triton(self._device):
            return [_TritonCall(tiles, window, self._device)]
        calls: list[_Call] = []
        if self._dtype == torch.float32:
            if singles := [tile for tile in tiles if len(tile.rows) == 1]:
                calls.append(_InPlaceCall(singles, window))
            tiles = [tile for tile in tiles if len(tile.rows) > 1]
        by_shape = defaultdict(list)
        for tile in tiles:
            by_shape[len(tile.rows), len(tile.keys(window))].append(tile)
        for (_, length), same_shape in by_shape.items():
            max_tiles = 1 if tile_by_tile else max(1, _GATHERED_TOKENS // length)
            for start in range(0, len(same_shape), max_tiles):
                calls.append(_GatheredCall(same_shape[start : start + max_tiles], window, self._dtype))
        return calls
