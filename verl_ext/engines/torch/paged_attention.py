"""Attention over the slots of the prefix cache, with shapes fixed by each token's own position.

A prompt token sits in a tile of `TILE` queries at fixed absolute positions; an answer token is a tile of one.
Either reads the keys in its window, padded to multiples of `TILE`. Tiles of one shape go through the
kernel as separate batch items, so no reduction ever depends on a neighbour or on what was cached.
In float32 on CPU, answer tokens instead read the cache where it lies, each score and sum on its own.
"""

import warnings
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from verl_ext.engines.torch.invariant_operations import opaque
from verl_ext.kernels.attention import AttentionOptions, Window, additive_mask
from verl_ext.kernels.threads import threads

TILE = 32
_QUERY_ROWS = 8  # aligns every thread's scratch space the same way, since alignment affects BLAS's rounding
_GATHERED_TOKENS = {"cpu": 2048, "cuda": 1 << 18}  # keys gathered at once; on CPU, what fits its cache


@dataclass(frozen=True)
class Tile:
    """Queries of one sequence that go through attention together: a block of prompt tokens, or one sampled token."""

    first_position: int
    rows: list[int]
    """For each query, its row in this forward pass, or -1 where there is none."""
    slots: np.ndarray
    """The cache slot of each token of its sequence."""

    def earliest(self, window: Window | None) -> int:
        return window.earliest(self.first_position) if window else 0

    def keys(self, window: Window | None) -> range:
        """Return the positions that it attends to, rounded out to whole tiles."""
        return range(self.earliest(window) // TILE * TILE, (self.first_position // TILE + 1) * TILE)


class _GatheredCall:
    """One call of the attention kernel for tiles of one shape.

    Their keys and values are first copied out of the cache.
    """

    def __init__(self, tiles: list[Tile], window: Window | None, device: torch.device, dtype: torch.dtype) -> None:
        spans = [tile.keys(window) for tile in tiles]
        slots = np.empty((len(tiles), len(spans[0])), dtype=np.int64)
        for padded, tile, span in zip(slots, tiles, spans, strict=True):
            known = tile.slots[span.start : span.stop]
            padded[: len(known)], padded[len(known) :] = known, known[0]  # masked, but it must be finite
        self.slots = torch.from_numpy(slots).flatten().to(device)
        rows = torch.tensor([tile.rows for tile in tiles])
        self.count, self.size = rows.shape
        self.query_rows = rows.flatten().clamp(min=0).to(device)
        self.real = (rows.flatten() >= 0).nonzero().flatten().to(device)
        self.output_rows = self.query_rows[self.real]
        positions = np.add.outer([tile.first_position for tile in tiles], np.arange(self.size))[:, None, :, None]
        keys = np.add.outer([span.start for span in spans], np.arange(len(spans[0])))[:, None, None]
        visible = (keys <= positions) & (keys >= (window.earliest(positions) if window else 0))
        self.mask = additive_mask(torch.from_numpy(visible), dtype).to(device)

    def attend(self, queries: Tensor, stored: Tensor, options: AttentionOptions) -> Tensor:
        _, heads, width = queries.shape
        kv_heads = stored.shape[2]
        keys, values = (
            stored.index_select(0, self.slots).view(self.count, -1, 2, kv_heads, width).permute(2, 0, 3, 1, 4)
        )
        picked = queries.index_select(0, self.query_rows)
        if self.size == 1 and options.is_plain_softmax:  # heads that share keys become rows of one matmul
            sharing = heads // kv_heads
            picked = F.pad(picked.view(self.count, kv_heads, sharing, width), (0, 0, 0, -sharing % _QUERY_ROWS))
            output = F.scaled_dot_product_attention(picked, keys, values, self.mask, scale=options.scale)
            return output[:, :, :sharing].reshape(-1, heads, width)
        picked = picked.view(self.count, self.size, heads, width).transpose(1, 2)
        output = options.attend(picked, keys, values, self.mask)
        return output.transpose(1, 2).reshape(-1, heads, width).index_select(0, self.real)


def _padded_length(length: int) -> int:
    """Round up to a multiple of the widest vector, and to one of eight sizes per doubling, so that a batch has few
    sizes.
    """
    return length + -length % max(16, 1 << length.bit_length() >> 4)


class _InPlaceCall:
    """Attention for single-query tiles of any length.

    It reads the cache in place, since copying would cost as much as the arithmetic.
    """

    def __init__(self, tiles: list[Tile], window: Window | None) -> None:
        tiles = sorted(tiles, key=lambda tile: tile.first_position - tile.earliest(window))
        self.output_rows = torch.tensor([tile.rows[0] for tile in tiles])
        self._slots = [tile.slots[tile.earliest(window) : tile.first_position + 1] for tile in tiles]
        self._patterns: dict[tuple[int, int], _Pattern] = {}

    def attend(self, queries: Tensor, stored: Tensor, options: AttentionOptions) -> Tensor:
        (_, heads, width), kv_heads = queries.shape, stored.shape[2]
        table = stored.view(-1, width)
        if (heads, kv_heads) not in self._patterns:
            self._patterns[heads, kv_heads] = _Pattern(self._slots, heads, kv_heads, len(table))
        pattern = self._patterns[heads, kv_heads]
        picked = queries.index_select(0, self.output_rows).view(-1, width)
        pattern.weights.copy_(pattern.mask if options.is_plain_softmax else torch.zeros(()))
        torch.sparse.sampled_addmm(pattern.matrix, picked, table.T, alpha=options.scale, out=pattern.matrix)
        for block, mask in zip(pattern.blocks, pattern.masks, strict=True):
            if options.is_plain_softmax:
                torch.softmax(block, -1, out=block)
            else:
                block.copy_(options.weights(block, mask))
        sums, *_ = torch.embedding_bag(
            table[kv_heads:], pattern.key_rows, pattern.offsets, False, 0, False, pattern.weights, True
        )
        return sums.view(-1, heads, width)


class _Pattern:
    """A sparse matrix with a row for each head of each query, which marks its keys in the cache."""

    def __init__(self, slots: list[np.ndarray], heads: int, kv_heads: int, table_rows: int) -> None:
        kv_head = np.arange(heads)[:, None] // (heads // kv_heads)
        key_rows, masks, lengths = [], [], [_padded_length(len(query_slots)) for query_slots in slots]
        for length, group in groupby(slots, lambda query_slots: _padded_length(len(query_slots))):
            same_length = list(group)
            padded = np.empty((len(same_length), 1, length), dtype=np.int64)
            mask = np.zeros((len(same_length), heads, length), dtype=np.float32)
            for index, query_slots in enumerate(same_length):
                padded[index, 0, : len(query_slots)], padded[index, 0, len(query_slots) :] = query_slots, query_slots[0]
                mask[index, :, len(query_slots) :] = -np.inf
            key_rows.append(torch.from_numpy(padded * 2 * kv_heads + kv_head).flatten())
            masks.append(torch.from_numpy(mask)[:, :, None])
        self.key_rows, self.mask = torch.cat(key_rows), torch.cat([mask.flatten() for mask in masks])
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
        """Views of `weights`, as one dense matrix for each padded length."""


class PagedAttention:
    """Holds the KV cache of every layer, and computes attention over it. Call `prepare` before each forward pass."""

    def __init__(self, capacity: int, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        self._capacity, self._device, self._dtype, self._deterministic = capacity, device, dtype, deterministic
        self._stored: dict[torch.nn.Module, Tensor] = {}
        self.prepare([], [])

    def prepare(self, slots: list[int], tiles: list[Tile]) -> None:
        """Describe the next forward pass: the slot that each row writes, and the tiles that cover the rows."""
        self._written, self._tiles = torch.tensor(slots, device=self._device), tiles
        self._calls: dict[tuple[Window | None, bool], list[_GatheredCall | _InPlaceCall]] = {}

    def release_memory(self) -> None:
        self._stored.clear()

    @opaque
    def __call__(
        self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
        return self.attend(layer, queries.contiguous(), keys, values, options)[None]

    def attend(
        self, layer: torch.nn.Module, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Write the keys and values to the cache, and attend.

        Tensors are [rows, heads, width]; rows beyond the prepared ones are padding.
        """
        fresh = torch.stack([keys, values], dim=1)[: len(self._written)]
        if layer not in self._stored:
            self._stored[layer] = fresh.new_empty(self._capacity, *fresh.shape[1:])
        stored = self._stored[layer].index_copy_(0, self._written, fresh)
        # Soft caps and sinks need general matmuls, whose rounding depends on the number of tiles and threads.
        alone = self._deterministic and not options.is_plain_softmax
        if (options.window, alone) not in self._calls:
            self._calls[options.window, alone] = self._plan(options.window, alone)
        calls, output = self._calls[options.window, alone], torch.zeros_like(queries)
        with threads(1) if alone and any(isinstance(call, _GatheredCall) for call in calls) else nullcontext():
            for call in calls:
                output.index_copy_(0, call.output_rows, call.attend(queries, stored, options))
        return output

    def _plan(self, window: Window | None, alone: bool) -> list[_GatheredCall | _InPlaceCall]:
        calls: list[_GatheredCall | _InPlaceCall] = []
        tiles, by_shape = self._tiles, defaultdict(list)
        if self._device.type == "cpu" and self._dtype == torch.float32:
            if singles := [tile for tile in tiles if len(tile.rows) == 1]:
                calls.append(_InPlaceCall(singles, window))
            tiles = [tile for tile in tiles if len(tile.rows) > 1]
        for tile in tiles:
            by_shape[len(tile.rows), len(tile.keys(window))].append(tile)
        for (_, length), alike in by_shape.items():
            max_tiles = 1 if alone else max(1, _GATHERED_TOKENS[self._device.type] // length)
            for start in range(0, len(alike), max_tiles):
                calls.append(_GatheredCall(alike[start : start + max_tiles], window, self._device, self._dtype))
        return calls
