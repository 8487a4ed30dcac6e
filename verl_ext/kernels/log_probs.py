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

Reading = Callable[[Tensor], Tensor]
"""From rows of log-probs over the vocabulary to a number, or a few, for each row."""


@dataclass(frozen=True)
class LogitTransform:
    """What some architectures do to the output head's product."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


@dataclass(frozen=True)
class Head:
    layer: Any
    transform: LogitTransform
    temperature: float
    kernels: Kernels

    def __call__(self, hidden: Tensor, positions: np.ndarray, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each target's log-prob and its position's entropy. Targets at one position share its logits."""
        distinct, owners = np.unique(positions, return_inverse=True)  # on the host, which a GPU then never holds up
        rows = hidden.index_select(0, _beside(hidden, distinct))
        log_probs, entropy = _ChunkedHead.apply(rows, self.layer.weight, self.layer.bias, owners, targets, self)
        return log_probs, entropy.index_select(0, _beside(hidden, owners))

    def read(self, hidden: Tensor, positions: np.ndarray, reading: Reading, masks: Ragged | None) -> Tensor:
        """Apply `reading` to each position's log-probs, within its mask if there is one. This gives no gradient."""
        rows, weight, results = hidden.index_select(0, _beside(hidden, positions)), self.layer.weight, []
        for span in _spans(rows, len(weight), self.kernels.chunk_logits):
            log_probs, _ = self.log_softmax(rows[span], weight, self.layer.bias)
            results.append(reading(log_probs if masks is None else rows_within(log_probs, masks[span])))
            del log_probs  # so that two chunks never exist at once
        return torch.cat(results)

    def log_softmax(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the log-probs, in the products' memory where possible, and the slope of a soft cap."""
        logits, cap = self.transform(self.kernels.linear(hidden, weight, bias)), self.transform.softcap
        slope = 1 - (logits / cap) ** 2 if cap else None
        for block in _spans(logits, logits.shape[1], self.kernels.block_logits):
            scaled = logits[block] if self.temperature == 1 else logits[block] / self.temperature
            logits[block] = scaled.log_softmax(-1)
        return logits, slope


def _spans(rows: Tensor, vocabulary: int, most_logits: int) -> list[slice]:
    """The last is a full one, since the backward pass need not compute that chunk again."""
    size = max(1, most_logits // vocabulary)
    return [slice(max(stop - size, 0), stop) for stop in range(len(rows), 0, -size)][::-1]


def _beside(tensor: Tensor, indices: np.ndarray) -> Tensor:
    return torch.from_numpy(indices).to(tensor.device)


def _members(owners: np.ndarray, span: slice, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The targets that belong to a range of positions, and their rows within it."""
    members = np.flatnonzero((owners >= span.start) & (owners < span.stop))
    return _beside(hidden, members), _beside(hidden, owners[members] - span.start)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        owners: np.ndarray,
        targets: Tensor,
        head: Head,
    ) -> tuple[Tensor, Tensor]:
        precise = torch.promote_types(hidden.dtype, torch.float32)
        picked, entropy = hidden.new_empty(len(targets), dtype=precise), hidden.new_empty(len(hidden), dtype=precise)
        for span in _spans(hidden, len(weight), head.kernels.chunk_logits):
            ctx.last = log_probs = None  # first, so that two chunks never exist at once
            ctx.last = log_probs, _ = head.log_softmax(hidden[span], weight, bias)
            members, rows = _members(owners, span, hidden)
            picked[members] = log_probs[rows, targets[members]]
            for block in _spans(log_probs, len(weight), head.kernels.block_logits):
                entropy[span][block] = -log_probs[block].exp().mul_(log_probs[block]).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.head, ctx.weight, ctx.owners = head, weight, owners
        ctx.set_materialize_grads(False)
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, grad_picked: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        head, kernels, owners = ctx.head, ctx.head.kernels, ctx.owners
        scale = head.transform.scale / head.temperature
        grad_picked = entropy.new_zeros(len(targets)) if grad_picked is None else grad_picked * scale
        row_totals = torch.zeros_like(entropy).index_add_(0, _beside(hidden, owners), grad_picked)
        grad_hidden = torch.empty_like(hidden)
        total = grad_weight = None
        grad_bias = entropy.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        with ExitStack() as until_the_end:
            for span in reversed(_spans(hidden, len(weight), head.kernels.chunk_logits)):
                grad, slope = ctx.last or head.log_softmax(hidden[span], weight, bias)
                ctx.last = None
                for block in _spans(
                    grad, len(weight), head.kernels.block_logits
                ):  # the log-probs turn into the logits' gradient
                    pull = row_totals[span][block, None]
                    if grad_entropy is not None:
                        surprise = grad[block] + entropy[span][block, None]
                        pull = pull + grad_entropy[span][block, None] * scale * surprise
                    grad[block].exp_().mul_(-pull)
                members, rows = _members(owners, span, hidden)
                grad.index_put_((rows, targets[members]), grad_picked[members], True)
                if slope is not None:
                    grad *= slope
                grad_hidden[span] = kernels.linear(grad.to(weight.dtype), weight.T)
                if ctx.needs_input_grad[1]:
                    if total is None:
                        summing = kernels.summing_gradient(ctx.weight, entropy.dtype)
                        total, grad_weight = until_the_end.enter_context(summing)
                    kernels.add_product(total, grad.T, hidden[span])
                if grad_bias is not None:
                    grad_bias += grad.sum(0)
                del grad
        return grad_hidden, grad_weight, grad_bias, None, None, None
