"""Batch-invariant attention that reads the KV cache in place.

A program takes one token and one KV head. It walks that token's keys in steps of a fixed size, from the first that the
token sees. So it cannot tell a prompt's token from a sampled one, or a cached key from a fresh one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_ext.kernels.attention import AttentionOptions

_SMALLEST_TILE = 16  # of `tl.dot`
_MAX_KEYS = 64
_KEY_BYTES = 16 << 10  # wide heads take fewer keys in a step, so that they fit in shared memory


def attend(queries: Tensor, stored: Tensor, slots: Tensor, spans: Tensor, options: AttentionOptions) -> Tensor:
    """Attend from contiguous queries as [rows, heads, width] to a cache of [slots, 2, kv_heads, width].

    Row `i` sees the slots `slots[spans[i, 0] : spans[i, 1]]`.
    """
    output = torch.empty_like(queries)
    (rows, heads, width), kv_heads = queries.shape, stored.shape[2]
    group = heads // kv_heads
    padded_group, padded_width = (max(_SMALLEST_TILE, triton.next_power_of_2(size)) for size in (group, width))
    keys = max(_SMALLEST_TILE, min(_MAX_KEYS, _KEY_BYTES // (padded_width * stored.itemsize)))
    sizes = kv_heads, group, width, padded_group, padded_width, keys
    scoring = float(options.scale), float(options.softcap) if options.softcap else None, options.sinks
    _attend[rows, kv_heads](queries, stored, slots, spans, output, *scoring, *sizes, num_stages=2)
    return output


@triton.jit
def _attend(
    queries: tl.tensor,
    stored: tl.tensor,
    slots: tl.tensor,
    spans: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The `GROUP` heads that share the KV head are the rows of each matmul. The softmax is the usual running one."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    member, column = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_WIDTH)[None, :]
    head = kv_head * GROUP + member
    offsets = (row * KV_HEADS * GROUP + head[:, None]) * WIDTH + column
    is_real = (member[:, None] < GROUP) & (column < WIDTH)
    query = tl.load(queries + offsets, is_real, 0.0)
    if sinks is None:
        largest = tl.full((PADDED_GROUP,), float("-inf"), tl.float32)
        total = tl.zeros((PADDED_GROUP,), tl.float32)
    else:  # a sink is a first score, with no value
        largest = tl.load(sinks + head, member < GROUP, 0.0).to(tl.float32)
        total = tl.full((PADDED_GROUP,), 1.0, tl.float32)
    mixed = tl.zeros((PADDED_GROUP, PADDED_WIDTH), tl.float32)
    stop = tl.load(spans + 2 * row + 1)
    for first in range(tl.load(spans + 2 * row), stop, KEYS):
        index = first + tl.arange(0, KEYS)
        slot = tl.load(slots + index, index < stop, 0)
        at_keys = stored + (slot[:, None] * 2 * KV_HEADS + kv_head) * WIDTH + column
        is_seen = (index[:, None] < stop) & (column < WIDTH)
        scores = tl.dot(query, tl.trans(tl.load(at_keys, is_seen, 0.0)), input_precision="ieee") * scale
        if softcap is not None:
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap  # tanh
        scores = tl.where(index[None, :] < stop, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - new_largest[:, None])
        decay = tl.exp(largest - new_largest)
        values = tl.load(at_keys + KV_HEADS * WIDTH, is_seen, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        largest = new_largest
    tl.store(output + offsets, (mixed / total[:, None]).to(output.dtype.element_ty), is_real)
