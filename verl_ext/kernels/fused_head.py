"""The output head for GPUs, where its time goes into moving logits to and from memory.

The logits stay in the dtype of the output layer. One compiled kernel reduces each row to three numbers, and another
overwrites the row with its gradient. Both always get `BLOCK_ROWS` rows, so each is compiled once for a model.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from verl_ext.kernels.compilation import run_compiled
from verl_ext.kernels.log_probs import Head, LogitTransform
from verl_ext.kernels.transfers import to_device

BLOCK_ROWS = 512
CHUNK_BYTES = 1 << 30
"""The most memory that the logits of one matmul take. Each chunk reads the whole weight, so large ones are cheaper."""


class FusedHead(Head):
    """A `Head` that makes no float32 copy of the logits when it scores targets."""

    def _score(self, rows: Tensor, row_of_target: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        weight, bias = self.layer.weight, self.bias
        # An entry is an index into the flattened logits. Targets that are the same token in the same row share one.
        entries, entry_of_target = np.unique(row_of_target * len(weight) + targets, return_inverse=True)
        whole_blocks = F.pad(rows, (0, 0, 0, -len(rows) % BLOCK_ROWS))
        log_probs, entropy = _FusedHead.apply(whole_blocks, weight, bias, entries, self)
        return log_probs.index_select(0, to_device(entry_of_target, rows.device)), entropy[: len(rows)]


def row_statistics(logits: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
    """Return [rows, 3]: the softmax's largest input, the log-sum-exp of the inputs less that, and the entropy.

    The first two are kept apart, since their sum would round away the log-prob of a token that is nearly certain.
    """
    scaled = transform(logits) / temperature
    largest = scaled.amax(-1, keepdim=True)
    shifted = scaled - largest
    weights = shifted.exp()
    total = weights.sum(-1, keepdim=True)
    return torch.cat([largest, total.log(), total.log() - (weights * shifted).sum(-1, keepdim=True) / total], -1)


def overwrite_with_gradient(logits: Tensor, by_row: Tensor, transform: LogitTransform, temperature: float) -> None:
    logits.copy_(_gradient(logits, by_row, 0, transform, temperature))


def _gradient(
    logits: Tensor, by_row: Tensor, as_target: Tensor | float, transform: LogitTransform, temperature: float
) -> Tensor:
    """Return the logits' gradient, by the formula of `log_probs._ChunkedHead`.

    `by_row` is [rows, 5]: the row's statistics, the sum of its targets' gradients, and its entropy's gradient.
    `as_target` is the gradient of each logit's own log-prob.
    """
    largest, log_sum, entropy, grad_sum, grad_entropy = by_row.split(1, -1)
    transformed = transform(logits)
    log_probs = transformed / temperature - largest - log_sum
    gradient = as_target - log_probs.exp() * (grad_sum + grad_entropy * (log_probs + entropy))
    if transform.softcap:
        gradient = gradient * (1 - (transformed / transform.softcap) ** 2)
    return gradient * (transform.scale / temperature)


def _chunks(rows: int, weight: Tensor, entries: np.ndarray) -> list[tuple[slice, slice]]:
    """Return the rows and the entries of each chunk. The short one is first, since the last is not computed twice."""
    size = max(1, CHUNK_BYTES // (BLOCK_ROWS * len(weight) * weight.itemsize)) * BLOCK_ROWS
    bounds = [(max(stop - size, 0), stop) for stop in reversed(range(rows, 0, -size))]
    return [(slice(*pair), slice(*entries.searchsorted(np.multiply(pair, len(weight))).tolist())) for pair in bounds]


class _FusedHead(torch.autograd.Function):
    """The log-probs of `entries`, which are sorted, and each row's entropy."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, entries: np.ndarray, head: Head
    ) -> tuple[Tensor, Tensor]:
        ctx.head, ctx.chunks = head, _chunks(len(hidden), weight, entries)
        indices, vocabulary = to_device(entries, hidden.device), len(weight)
        by_block, by_chunk = [], []
        for rows, within in ctx.chunks:
            ctx.last_logits = None  # free the previous chunk before this one is computed
            ctx.last_logits = F.linear(hidden[rows], weight, bias)
            by_chunk.append(ctx.last_logits.view(-1).index_select(0, indices[within] - rows.start * vocabulary))
            by_block += [
                run_compiled(row_statistics, block, head.transform, head.temperature)
                for block in ctx.last_logits.split(BLOCK_ROWS)
            ]
        statistics, entry_logits = torch.cat(by_block), torch.cat(by_chunk)
        ctx.save_for_backward(hidden, weight, bias, indices, entry_logits, statistics)
        largest, log_sum, _ = statistics.index_select(0, indices // vocabulary).unbind(1)
        return head.transform(entry_logits) / head.temperature - largest - log_sum, statistics[:, 2].clone()

    @staticmethod
    def backward(ctx: Any, grad_entries: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, indices, entry_logits, statistics = ctx.saved_tensors
        options, vocabulary = (ctx.head.transform, ctx.head.temperature), len(weight)
        row_of_entry = indices // vocabulary
        grad_sum = torch.zeros_like(grad_entropy).index_add_(0, row_of_entry, grad_entries)
        by_row = torch.cat([statistics, grad_sum[:, None], grad_entropy[:, None]], 1)
        # For a likely target, the two terms nearly cancel. So they are added in float32, and only then rounded.
        at_entries = _gradient(entry_logits[:, None], by_row[row_of_entry], grad_entries[:, None], *options)
        at_entries = at_entries[:, 0].to(weight.dtype)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = statistics.new_zeros(weight.shape) if ctx.needs_input_grad[1] else None
        grad_bias = statistics.new_zeros(vocabulary) if ctx.needs_input_grad[2] else None
        for rows, within in reversed(ctx.chunks):
            grad = F.linear(hidden[rows], weight, bias) if ctx.last_logits is None else ctx.last_logits
            ctx.last_logits = None
            for block in (slice(start, start + BLOCK_ROWS) for start in range(0, len(grad), BLOCK_ROWS)):
                run_compiled(overwrite_with_gradient, grad[block], by_row[rows][block], *options)
            grad.view(-1).index_copy_(0, indices[within] - rows.start * vocabulary, at_entries[within])
            torch.mm(grad, weight, out=grad_hidden[rows])
            if grad_weight is not None:
                ctx.head.kernels.add_matmul(grad_weight, grad.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=grad_bias.dtype)
            del grad  # free this chunk before the next is computed
        return grad_hidden, grad_weight, grad_bias, None, None
