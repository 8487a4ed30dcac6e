"""Log-probs and entropy from hidden states, a chunk of positions at a time, so the full logits never exist."""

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


@dataclass(frozen=True)
class Head:
    """A model's output layer and softmax, applied to a chunk of positions at a time."""

    layer: Any
    transform: LogitTransform
    temperature: float
    kernels: Kernels

    def __call__(self, hidden: Tensor, positions: np.ndarray, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each target's log-prob and its position's entropy. Targets at one position share its logits."""
        distinct, row_of_target = np.unique(positions, return_inverse=True)  # on the host, to avoid a GPU sync
        rows = hidden.index_select(0, _on_device_of(hidden, distinct))
        log_probs, entropy = _ChunkedHead.apply(rows, self.layer.weight, self.layer.bias, row_of_target, targets, self)
        return log_probs, entropy.index_select(0, _on_device_of(hidden, row_of_target))

    def reduce_rows(self, hidden: Tensor, positions: np.ndarray, reducer: RowReducer, masks: Ragged | None) -> Tensor:
        """Apply `reducer` to each position's log-probs, within its mask if there is one. This gives no gradient."""
        rows, weight, results = hidden.index_select(0, _on_device_of(hidden, positions)), self.layer.weight, []
        for span in _spans(rows, len(weight), self.kernels.chunk_logits):
            log_probs = self.log_softmax(rows[span], weight, self.layer.bias)[0]
            results.append(reducer(log_probs if masks is None else rows_within(log_probs, masks[span])))
            del log_probs  # so that two chunks never exist at once
        return torch.cat(results)

    def log_softmax(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the log-probs, which reuse the logits' memory, and the derivative of the soft cap if there is one."""
        logits, cap = self.transform(self.kernels.linear(hidden, weight, bias)), self.transform.softcap
        slope = 1 - (logits / cap) ** 2 if cap else None
        for block in _spans(logits, logits.shape[1], self.kernels.block_logits):
            scaled = logits[block] if self.temperature == 1 else logits[block] / self.temperature
            logits[block] = scaled.log_softmax(-1)
        return logits, slope


def _spans(rows: Tensor, vocabulary: int, max_logits: int) -> list[slice]:
    """Cut the rows into chunks.

    The short one comes first, because the backward pass reuses the last without recomputing it.
    """
    size = max(1, max_logits // vocabulary)
    return [slice(max(stop - size, 0), stop) for stop in range(len(rows), 0, -size)][::-1]


def _on_device_of(tensor: Tensor, indices: np.ndarray) -> Tensor:
    return torch.from_numpy(indices).to(tensor.device)


def _members(row_of_target: np.ndarray, span: slice, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return the targets that belong to a range of rows, and their row numbers within that range."""
    members = np.flatnonzero((row_of_target >= span.start) & (row_of_target < span.stop))
    return _on_device_of(hidden, members), _on_device_of(hidden, row_of_target[members] - span.start)


class _ChunkedHead(torch.autograd.Function):
    """Target log-probs and entropies with a hand-written gradient, which recomputes each chunk's logits in turn."""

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
        precise = torch.promote_types(hidden.dtype, torch.float32)
        picked, entropy = hidden.new_empty(len(targets), dtype=precise), hidden.new_empty(len(hidden), dtype=precise)
        for span in _spans(hidden, len(weight), head.kernels.chunk_logits):
            ctx.last = log_probs = None  # first, so that two chunks never exist at once
            ctx.last = head.log_softmax(hidden[span], weight, bias)
            log_probs = ctx.last[0]
            members, rows = _members(row_of_target, span, hidden)
            picked[members] = log_probs[rows, targets[members]]
            for block in _spans(log_probs, len(weight), head.kernels.block_logits):
                entropy[span][block] = -log_probs[block].exp().mul_(log_probs[block]).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.head, ctx.weight, ctx.row_of_target = head, weight, row_of_target
        ctx.set_materialize_grads(False)
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, grad_picked: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        head, kernels, row_of_target = ctx.head, ctx.head.kernels, ctx.row_of_target
        scale = head.transform.scale / head.temperature
        grad_picked = entropy.new_zeros(len(targets)) if grad_picked is None else grad_picked * scale
        row_totals = torch.zeros_like(entropy).index_add_(0, _on_device_of(hidden, row_of_target), grad_picked)
        grad_hidden = torch.empty_like(hidden)
        total = grad_weight = None
        grad_bias = entropy.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        with ExitStack() as stack:
            for span in reversed(_spans(hidden, len(weight), head.kernels.chunk_logits)):
                grad, slope = ctx.last or head.log_softmax(hidden[span], weight, bias)
                ctx.last = None
                # `grad` holds the log-probs, and is turned into the logits' gradient in place.
                for block in _spans(grad, len(weight), head.kernels.block_logits):
                    row_weights = row_totals[span][block, None]
                    if grad_entropy is not None:
                        surprise = grad[block] + entropy[span][block, None]
                        row_weights = row_weights + grad_entropy[span][block, None] * scale * surprise
                    grad[block].exp_().mul_(-row_weights)
                members, rows = _members(row_of_target, span, hidden)
                grad.index_put_((rows, targets[members]), grad_picked[members], True)
                if slope is not None:
                    grad *= slope
                grad_hidden[span] = kernels.linear(grad.to(weight.dtype), weight.T)
                if ctx.needs_input_grad[1]:
                    if total is None:
                        summing = kernels.summing_gradient(ctx.weight, entropy.dtype)
                        total, grad_weight = stack.enter_context(summing)
                    kernels.add_product(total, grad.T, hidden[span])
                if grad_bias is not None:
                    grad_bias += grad.sum(0)
                del grad, slope
        return grad_hidden, grad_weight, grad_bias, None, None, None
