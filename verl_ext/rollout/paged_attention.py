"""Attention over the slots of the prefix cache, with shapes fixed by each token's own position.

A prompt token sits in a tile of `TILE` queries at fixed absolute positions; an answer token is a tile of one.
Either reads its ancestors' keys, padded to the next multiple of `TILE`. Tiles of one shape go through the
kernel as separate batch items, so no reduction ever depends on a neighbour or on what was cached.
In float32 on CPU, answer tokens instead read the cache where it lies, each score and sum on its own.
"""

import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

NAME = "verl_ext_paged"
TILE = 32
_QUERY_ROWS = 8  # keeps each thread's scratch space in the kernel aligned alike, which BLAS rounds by
_GATHERED_TOKENS = {"cpu": 2048, "cuda": 1 << 18}  # on CPU, what stays in the processor's cache


@dataclass(frozen=True)
class Tile:
    first_position: int
    rows: list[int]
    """For each query, its row in this forward pass, or -1 where there is none."""
    slots: np.ndarray
    """The slots of its sequence's tokens."""


class _Call:
    """Tiles of one shape, as tensors."""

    def __init__(self, tiles: list[Tile], length: int, device: torch.device, dtype: torch.dtype) -> None:
        slots = np.empty((len(tiles), length), dtype=np.int64)
        for padded, tile in zip(slots, tiles, strict=True):
            known = tile.slots[:length]
            padded[: len(known)], padded[len(known) :] = known, known[0]  # masked, but it must be finite
        self.slots = torch.from_numpy(slots).flatten().to(device)
        rows = torch.tensor([tile.rows for tile in tiles], device=device)
        self.count, self.size = rows.shape
        self.query_rows = rows.flatten().clamp(min=0)
        self.real = (rows.flatten() >= 0).nonzero().flatten()
        self.output_rows = self.query_rows[self.real]
        positions = torch.tensor([tile.first_position for tile in tiles])[:, None] + torch.arange(self.size)
        hidden = (torch.arange(length) > positions[..., None])[:, None]
        self.mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf).to(device)

    def attend(self, queries: Tensor, stored: Tensor, scale: float | None) -> Tensor:
        _, heads, width = queries.shape
        kv_heads = stored.shape[2]
        keys, values = (
            stored.index_select(0, self.slots).view(self.count, -1, 2, kv_heads, width).permute(2, 0, 3, 1, 4)
        )
        picked = queries.index_select(0, self.query_rows)
        if self.size == 1:  # heads that share keys become rows of one product
            sharing = heads // kv_heads
            picked = F.pad(picked.view(self.count, kv_heads, sharing, width), (0, 0, 0, -sharing % _QUERY_ROWS))
            output = F.scaled_dot_product_attention(picked, keys, values, self.mask, scale=scale)
            return output[:, :, :sharing].reshape(-1, heads, width)
        picked = picked.view(self.count, self.size, heads, width).transpose(1, 2)
        output = F.scaled_dot_product_attention(picked, keys, values, self.mask, scale=scale, enable_gqa=True)
        return output.transpose(1, 2).reshape(-1, heads, width).index_select(0, self.real)


class _InPlaceCall:
    """Tiles of one query, of any lengths. Gathering their keys would cost as much as the arithmetic."""

    def __init__(self, tiles: list[Tile]) -> None:
        self.output_rows = torch.tensor([tile.rows[0] for tile in tiles])
        self._slots = [tile.slots[: tile.first_position + 1] for tile in tiles]
        self._patterns: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def attend(self, queries: Tensor, stored: Tensor, scale: float | None) -> Tensor:
        (_, heads, width), kv_heads = queries.shape, stored.shape[2]
        table = stored.view(-1, width)
        if (heads, kv_heads) not in self._patterns:
            pattern = self._pattern(heads, kv_heads, len(table))
            self._patterns[heads, kv_heads] = pattern, torch.repeat_interleave(pattern.crow_indices().diff().int())
        pattern, query_of_score = self._patterns[heads, kv_heads]
        offsets, key_rows = pattern.crow_indices(), pattern.col_indices()
        picked = queries.index_select(0, self.output_rows).view(-1, width)
        torch.sparse.sampled_addmm(pattern, picked, table.T, beta=0, alpha=scale or width**-0.5, out=pattern)
        scores = pattern.values()
        highest = torch.segment_reduce(scores, "max", offsets=offsets, unsafe=True)
        weights = scores.sub_(highest.index_select(0, query_of_score)).exp_()
        totals = torch.segment_reduce(weights, "sum", offsets=offsets, unsafe=True)
        sums = F.embedding_bag(
            key_rows, table[kv_heads:], offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
        )
        return sums.div_(totals[:, None]).view(-1, heads, width)

    def _pattern(self, heads: int, kv_heads: int, table_rows: int) -> Tensor:
        """A sparse matrix with a row for each head of each query, which marks its keys in the cache."""
        own_head = np.arange(heads)[:, None] // (heads // kv_heads)
        key_rows = np.concatenate([(slots * 2 * kv_heads + own_head).ravel() for slots in self._slots])
        offsets = np.append(0, np.repeat([len(slots) for slots in self._slots], heads).cumsum())
        with warnings.catch_warnings(action="ignore"):  # torch calls the layout a beta
            return torch.sparse_csr_tensor(
                torch.from_numpy(offsets),
                torch.from_numpy(key_rows),
                torch.zeros(len(key_rows)),
                (len(offsets) - 1, table_rows),
                check_invariants=False,  # the keys go by position, not by slot
            )


class PagedAttention:
    def __init__(self, capacity: int, device: torch.device, dtype: torch.dtype) -> None:
        self._capacity, self._device, self._dtype = capacity, device, dtype
        self._stored: dict[torch.nn.Module, Tensor] = {}
        self._calls: list[_Call | _InPlaceCall] = []
        self._written = torch.empty(0)

    def prepare(self, slots: list[int], tiles: list[Tile]) -> None:
        """Describe the next forward pass: the slot that each row writes, and the tiles that cover the rows."""
        self._written = torch.tensor(slots, device=self._device)
        self._calls, by_shape = [], defaultdict(list)
        if self._device.type == "cpu" and self._dtype == torch.float32:
            if singles := [tile for tile in tiles if len(tile.rows) == 1]:
                self._calls.append(_InPlaceCall(singles))
            tiles = [tile for tile in tiles if len(tile.rows) > 1]
        for tile in tiles:
            by_shape[len(tile.rows), (tile.first_position // TILE + 1) * TILE].append(tile)
        for (_, length), alike in by_shape.items():
            most = max(1, _GATHERED_TOKENS[self._device.type] // length)
            for start in range(0, len(alike), most):
                self._calls.append(_Call(alike[start : start + most], length, self._device, self._dtype))

    def release_memory(self) -> None:
        self._stored.clear()

    def __call__(
        self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        fresh = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)
        if layer not in self._stored:
            self._stored[layer] = fresh.new_empty(self._capacity, *fresh.shape[1:])
        stored = self._stored[layer].index_copy_(0, self._written, fresh)
        queries = query[0].transpose(0, 1).contiguous()
        if len(self._calls) == 1 and isinstance(self._calls[0], _InPlaceCall):  # its rows are all rows, in order
            return self._calls[0].attend(queries, stored, scale)[None]
        output = torch.empty_like(queries)
        for call in self._calls:
            output.index_copy_(0, call.output_rows, call.attend(queries, stored, scale))
        return output[None]


def _attention(
    layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, paged: PagedAttention, **options: Any
) -> tuple[Tensor, None]:
    return paged(layer, query, key, value, options.get("scaling")), None


AttentionInterface.register(NAME, _attention)
