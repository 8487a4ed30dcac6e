"""Log-probs and entropy from hidden states, a chunk of positions at a time, so the full logits never exist."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from verl_ext.kernels.cpu.lean_layers import gradient_of
from verl_ext.kernels.cpu.products import add_product, linear, product
from verl_ext.kernels.cpu.side_by_side import turn
from verl_ext.models.architecture import LogitTransform

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 27}
BLOCK_LOGITS = {"cpu": 1 << 19, "cuda": 1 << 27}  # on CPU, the passes of a softmax then stay in the processor's cache


def chunked_log_probs(
    hidden: Tensor,
    head: Any,
    positions: Tensor,
    targets: Tensor,
    transform: LogitTransform,
    temperature: float,
    lean: bool,
) -> tuple[Tensor, Tensor]:
    """Return each target's log-prob and its position's entropy. Targets that share a position share its logits.

    With `lean`, the head's gradient is added straight to its `.grad`, as the lean layers do.
    """
    distinct, owners = positions.unique(return_inverse=True)
    lean_head = head if lean else None
    log_probs, entropy = _ChunkedHead.apply(
        hidden.index_select(0, distinct), head.weight, head.bias, owners, targets, transform, temperature, lean_head
    )
    return log_probs, entropy.index_select(0, owners)


def _spans(rows: Tensor, vocabulary: int, limits: dict[str, int]) -> list[slice]:
    """The last is a full one, since the backward pass need not compute that chunk again."""
    size = max(1, limits[rows.device.type] // vocabulary)
    return [slice(max(stop - size, 0), stop) for stop in range(len(rows), 0, -size)][::-1]


def _members(owners: Tensor, span: slice) -> tuple[Tensor, Tensor]:
    """The targets that belong to a range of positions, and their rows within it."""
    members = ((owners >= span.start) & (owners < span.stop)).nonzero().flatten()
    return members, owners[members] - span.start


def _log_softmax(products: Tensor, transform: LogitTransform, temperature: float) -> tuple[Tensor, Tensor | None]:
    """Return the log-probs, in the products' memory where possible, and the slope of a soft cap."""
    logits = transform(products)
    slope = 1 - (logits / transform.softcap) ** 2 if transform.softcap else None
    for block in _spans(logits, logits.shape[1], BLOCK_LOGITS):
        logits[block] = (logits[block] if temperature == 1 else logits[block] / temperature).log_softmax(-1)
    return logits, slope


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
        lean_head: Any,
    ) -> tuple[Tensor, Tensor]:
        precise = torch.promote_types(hidden.dtype, torch.float32)
        picked, entropy = hidden.new_empty(len(targets), dtype=precise), hidden.new_empty(len(hidden), dtype=precise)
        for span in _spans(hidden, len(weight), CHUNK_LOGITS):
            ctx.last = log_probs = None  # first, so that two chunks never exist at once
            ctx.last = log_probs, _ = _log_softmax(linear(hidden[span], weight, bias), transform, temperature)
            members, rows = _members(owners, span)
            picked[members] = log_probs[rows, targets[members]]
            for block in _spans(log_probs, len(weight), BLOCK_LOGITS):
                entropy[span][block] = -log_probs[block].exp().mul_(log_probs[block]).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, owners, targets, entropy)
        ctx.transform, ctx.temperature, ctx.lean_head = transform, temperature, lean_head
        ctx.set_materialize_grads(False)
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, grad_picked: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, owners, targets, entropy = ctx.saved_tensors
        transform, temperature = ctx.transform, ctx.temperature
        scale = transform.scale / temperature
        grad_picked = entropy.new_zeros(len(targets)) if grad_picked is None else grad_picked * scale
        row_totals = torch.zeros_like(entropy).index_add_(0, owners, grad_picked)
        grad_hidden = torch.empty_like(hidden)
        head = ctx.lean_head
        grad_weight = torch.zeros_like(weight, dtype=entropy.dtype) if ctx.needs_input_grad[1] and not head else None
        grad_bias = entropy.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        with ExitStack() as turns:
            for span in reversed(_spans(hidden, len(weight), CHUNK_LOGITS)):
                grad, slope = ctx.last or _log_softmax(linear(hidden[span], weight, bias), transform, temperature)
                ctx.last = None
                for block in _spans(grad, len(weight), BLOCK_LOGITS):  # the log-probs turn into the logits' gradient
                    pull = row_totals[span][block, None]
                    if grad_entropy is not None:
                        surprise = grad[block] + entropy[span][block, None]
                        pull = pull + grad_entropy[span][block, None] * scale * surprise
                    grad[block].exp_().mul_(-pull)
                members, rows = _members(owners, span)
                grad.index_put_((rows, targets[members]), grad_picked[members], True)
                if slope is not None:
                    grad *= slope
                grad_hidden[span] = product(grad.to(weight.dtype), weight)
                if ctx.needs_input_grad[1] and grad_weight is None:
                    turns.enter_context(turn(head.weight))
                    grad_weight = gradient_of(head.weight)
                if grad_weight is not None and weight.dtype == grad.dtype:
                    add_product(grad_weight, grad.T, hidden[span])
                elif grad_weight is not None:
                    grad_weight += grad.T.to(weight.dtype) @ hidden[span]
                if grad_bias is not None:
                    grad_bias += grad.sum(0)
                del grad
        return grad_hidden, None if head else grad_weight, grad_bias, None, None, None, None, None
