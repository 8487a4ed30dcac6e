"""Log-probs and entropy from hidden states, computed in chunks so that the full logits never exist.

The positions are split at two levels. A chunk is the rows of one matmul with the output layer, and bounds the memory.
A block is the rows of a chunk that one softmax takes, and on a CPU is small enough to stay in the cache.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_ext.core.columns import Ragged
from verl_ext.kernels.base import Kernels
from verl_ext.kernels.sampling_mask import rows_within
from verl_ext.kernels.transfers import to_device

RowReducer = Callable[[Tensor], Tensor]
"""A function that reduces each row of log-probs over the vocabulary to one number, or to a few."""


@dataclass(frozen=True)
class LogitTransform:
    """The scaling and soft cap that some architectures apply to the output layer's result."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


def ban_bias(banned_ids: tuple[int, ...], vocabulary: int) -> Tensor:
    """Return a bias for the logits that takes these tokens' probability away.

    It is finite, so that entropy and gradients need no special case. Under Gemma's soft cap, about e^-30 remains.
    """
    return torch.zeros(vocabulary).index_fill_(0, torch.tensor([n for n in banned_ids if n < vocabulary]).long(), -1e4)


@dataclass(frozen=True)
class Head:
    """A model's output layer and softmax, applied to a chunk of positions at a time."""

    layer: Any
    transform: LogitTransform
    temperature: float
    kernels: Kernels
    ban: Tensor | None = None
    """From `ban_bias`, if some tokens are never sampled."""

    @property
    def bias(self) -> Tensor | None:
        if self.ban is None:
            return self.layer.bias
        return self.ban.to(self.layer.weight.dtype) + (0 if self.layer.bias is None else self.layer.bias)

    def __call__(self, hidden: Tensor, positions: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return each target's log-prob and its position's entropy, both [targets].

        `hidden` is [tokens, width], and row `positions[i]` of it predicts `targets[i]`. A position has several targets
        where sequences branch off a shared prefix, or where a sampling mask or a teacher's top tokens are scored too.
        Its logits are computed only once.
        """
        distinct, row_of_target = np.unique(positions, return_inverse=True)  # on the host, to avoid a GPU sync
        rows = hidden.index_select(0, to_device(distinct, hidden.device))
        log_probs, entropy = self._score(rows, row_of_target, targets.astype(np.int64))
        return log_probs, entropy.index_select(0, to_device(row_of_target, hidden.device))

    def _score(self, rows: Tensor, row_of_target: np.ndarray, targets: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return each target's log-prob, and each row's entropy."""
        tokens = to_device(targets, rows.device)
        return _ChunkedHead.apply(rows, self.layer.weight, self.bias, row_of_target, tokens, self)

    def reduce_rows(self, hidden: Tensor, positions: np.ndarray, reducer: RowReducer, masks: Ragged | None) -> Tensor:
        """Apply `reducer` to each position's log-probs over the vocabulary. Call this with gradients off.

        With sampling `masks`, each position's log-probs are first renormalised over the token ids in its mask.
        """
        rows = hidden.index_select(0, to_device(positions, hidden.device))
        weight, bias = self.layer.weight, self.bias
        results = []
        for chunk in _row_slices(rows, len(weight), self.kernels.max_logits_per_chunk):
            log_probs = self.log_softmax(rows[chunk], weight, bias)[0]
            results.append(reducer(log_probs if masks is None else rows_within(log_probs, masks[chunk])))
            del log_probs  # free this chunk before the next is computed
        return torch.cat(results)

    def log_softmax(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return one chunk's log-probs, and the soft cap's derivative if there is a cap. Both are [rows, vocabulary].

        The log-probs overwrite the logits, a block at a time.
        """
        logits = self.transform(self.kernels.linear(hidden, weight, bias))
        cap = self.transform.softcap
        cap_slope = 1 - (logits / cap) ** 2 if cap else None  # tanh' = 1 - tanh^2
        for block in _row_slices(logits, logits.shape[1], self.kernels.max_logits_per_block):
            scaled = logits[block] if self.temperature == 1 else logits[block] / self.temperature
            logits[block] = scaled.log_softmax(-1)
        return logits, cap_slope


def _row_slices(rows: Tensor, vocabulary: int, max_logits: int) -> list[slice]:
    """Split the rows into slices of at most `max_logits` logits each: 5 rows, 2 at a time, give 0:1, 1:3 and 3:5.

    The short slice comes first, because the backward pass reuses the last chunk, and a full one saves more work.
    """
    size = max(1, max_logits // vocabulary)
    return [slice(max(stop - size, 0), stop) for stop in range(len(rows), 0, -size)][::-1]


def _targets_in(chunk: slice, row_of_target: np.ndarray, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the targets that a chunk predicts, and the row of each within the chunk."""
    indices = np.flatnonzero((row_of_target >= chunk.start) & (row_of_target < chunk.stop))
    return to_device(indices, hidden.device), to_device(row_of_target[indices] - chunk.start, hidden.device)


class _ChunkedHead(torch.autograd.Function):
    """Target log-probs and entropies with a hand-written gradient, which recomputes each chunk's logits in turn.

    In one row, let z be the softmax's input, p = softmax(z), and H = -sum_j p_j log p_j the entropy. If g_t is the
    gradient of target t's log-prob and g_H that of the entropy, then

        dL/dz_j = -p_j * (sum_t g_t + g_H * (log p_j + H)) + (the sum of g_t over the targets that are token j)

    The gradient of the output layer's result is that times scale / temperature, and times the soft cap's derivative.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        row_of_target: np.ndarray,
        targets: Tensor,
        head: Head,
    ) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        target_log_probs = hidden.new_empty(len(targets), dtype=dtype)
        entropy = hidden.new_empty(len(hidden), dtype=dtype)
        for chunk in _row_slices(hidden, len(weight), head.kernels.max_logits_per_chunk):
            ctx.last_chunk = log_probs = None  # free the previous chunk before this one is computed
            ctx.last_chunk = head.log_softmax(hidden[chunk], weight, bias)  # the backward pass starts with the last
            log_probs = ctx.last_chunk[0]
            indices, rows = _targets_in(chunk, row_of_target, hidden)
            target_log_probs[indices] = log_probs[rows, targets[indices]]
            for block in _row_slices(log_probs, len(weight), head.kernels.max_logits_per_block):
                entropy[chunk][block] = -log_probs[block].exp().mul_(log_probs[block]).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        # A saved tensor may come back as another object, and the kernels need the parameter itself to reach `.grad`.
        ctx.weight_parameter = weight
        ctx.head, ctx.row_of_target = head, row_of_target
        ctx.set_materialize_grads(False)  # an unused output's gradient arrives as None, so its term can be skipped
        return target_log_probs, entropy

    @staticmethod
    def backward(ctx: Any, grad_targets: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        head, kernels, row_of_target = ctx.head, ctx.head.kernels, ctx.row_of_target
        _, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad[:3]
        scale = head.transform.scale / head.temperature
        grad_targets = entropy.new_zeros(len(targets)) if grad_targets is None else grad_targets * scale
        grad_sum_by_row = torch.zeros_like(entropy).index_add_(0, to_device(row_of_target, hidden.device), grad_targets)
        grad_hidden = torch.empty_like(hidden)
        grad_bias = entropy.new_zeros(len(weight)) if bias_needs_grad else None
        accumulator = None  # where the chunks' shares of the weight's gradient are summed
        grad_weight = None  # what autograd gets, which stays None if the accumulator is the weight's own `.grad`
        with ExitStack() as stack:
            for chunk in reversed(_row_slices(hidden, len(weight), kernels.max_logits_per_chunk)):
                # `grad` starts as the log-probs, and is turned into the logits' gradient in place.
                grad, cap_slope = ctx.last_chunk or head.log_softmax(hidden[chunk], weight, bias)
                ctx.last_chunk = None
                for block in _row_slices(grad, len(weight), kernels.max_logits_per_block):
                    factor = grad_sum_by_row[chunk][block, None]  # what multiplies -p_j in the formula
                    if grad_entropy is not None:
                        centred_log_probs = grad[block] + entropy[chunk][block, None]  # log p_j + H
                        factor = factor + grad_entropy[chunk][block, None] * scale * centred_log_probs
                        del centred_log_probs
                    grad[block].exp_().mul_(-factor)
                    del factor  # with an entropy term it fills a block, which on a GPU is the whole chunk
                indices, rows = _targets_in(chunk, row_of_target, hidden)
                grad.index_put_((rows, targets[indices]), grad_targets[indices], accumulate=True)
                if cap_slope is not None:
                    grad *= cap_slope
                grad_hidden[chunk] = kernels.linear(grad.to(weight.dtype), weight.T)
                if weight_needs_grad:
                    if accumulator is None:  # as late as possible, since entering may wait for a concurrent pass
                        accumulating = kernels.gradient_accumulator(ctx.weight_parameter, entropy.dtype)
                        accumulator, grad_weight = stack.enter_context(accumulating)
                    kernels.add_matmul(accumulator, grad.T, hidden[chunk])
                if grad_bias is not None:
                    grad_bias += grad.sum(0)
                del grad, cap_slope  # free this chunk before the next is computed
        return grad_hidden, grad_weight, grad_bias, None, None, None
