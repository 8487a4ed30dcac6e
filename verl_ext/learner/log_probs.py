"""Log-probs and entropy from hidden states, a chunk of positions at a time, so the full logits never exist."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_ext.models.architecture import LogitTransform

CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}


def chunked_log_probs(
    hidden: Tensor, head: Any, positions: Tensor, targets: Tensor, transform: LogitTransform, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return each target's log-prob and its position's entropy. Targets that share a position share its logits."""
    distinct, owners = positions.unique(return_inverse=True)
    log_probs, entropy = _ChunkedHead.apply(
        hidden.index_select(0, distinct), head.weight, head.bias, owners, targets, transform, temperature
    )
    return log_probs, entropy.index_select(0, owners)


def _chunks(hidden: Tensor, weight: Tensor, owners: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield a range of positions, the targets that belong to it, and their rows within it."""
    size = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
    for start in range(0, len(hidden), size):
        members = ((owners >= start) & (owners < start + size)).nonzero().flatten()
        yield slice(start, start + size), members, owners[members] - start


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        owners: Tensor,
        targets: Tensor,
        transform: LogitTransform,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        precise = torch.promote_types(hidden.dtype, torch.float32)
        picked, entropy = hidden.new_empty(len(targets), dtype=precise), hidden.new_empty(len(hidden), dtype=precise)
        for span, members, rows in _chunks(hidden, weight, owners):
            log_probs = transform(F.linear(hidden[span], weight, bias)).div_(temperature).log_softmax(-1)
            picked[members] = log_probs[rows, targets[members]]
            entropy[span] = -log_probs.exp().mul_(log_probs).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, owners, targets, entropy)
        ctx.transform, ctx.temperature = transform, temperature
        ctx.set_materialize_grads(False)
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, grad_picked: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, owners, targets, entropy = ctx.saved_tensors
        transform = ctx.transform
        if grad_picked is None:
            grad_picked = entropy.new_zeros(len(targets))
        row_totals = torch.zeros_like(entropy).index_add_(0, owners, grad_picked)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=entropy.dtype) if ctx.needs_input_grad[1] else None
        grad_bias = entropy.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        for span, members, rows in _chunks(hidden, weight, owners):
            logits = transform(F.linear(hidden[span], weight, bias))
            slope = 1 - (logits / transform.softcap) ** 2 if transform.softcap else None
            log_probs = logits.div_(ctx.temperature).log_softmax(-1)
            pull = row_totals[span, None]
            if grad_entropy is not None:
                pull = pull + grad_entropy[span, None] * (log_probs + entropy[span, None])
            grad = log_probs.exp_().mul_(-pull).index_put_((rows, targets[members]), grad_picked[members], True)
            grad = (
                grad.mul_(transform.scale / ctx.temperature)
                if slope is None
                else grad * slope * (transform.scale / ctx.temperature)
            )
            grad_hidden[span] = grad.to(weight.dtype) @ weight
            if grad_weight is not None and weight.dtype == grad.dtype:
                grad_weight.addmm_(grad.T, hidden[span])
            elif grad_weight is not None:
                grad_weight += grad.T.to(weight.dtype) @ hidden[span]
            if grad_bias is not None:
                grad_bias += grad.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None
