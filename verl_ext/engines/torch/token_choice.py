"""Sampling the next token from logits.

Each request brings its own random numbers, so the batch cannot affect the choice.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from verl_ext.core.errors import RunError
from verl_ext.engines.base import Sampling
from verl_ext.engines.torch.invariant_rows import log_softmax, row_sum, running_sum, softmax

_BLOCK_TOKENS = 128


class Choice(NamedTuple):
    """A sampled token, with its log-prob under the distribution that it was drawn from."""

    token: int
    log_prob: float
    mask: np.ndarray | None
    """The ids that truncation kept, in rising order. None unless the sampling asks for them."""


def choose_tokens(logits: Tensor, rows: list[int], uniforms: list[float], sampling: Sampling) -> list[Choice]:
    """Sample a token for each entry of `rows`, with the matching uniform number.

    `logits` is [rows, vocabulary], and several entries may name the same row.
    """
    log_probs = _distribution(logits, sampling)
    tokens = _invert_cdf(log_probs, rows, uniforms) if sampling.temperature else log_probs.argmax(-1)[rows]
    chosen = log_probs[rows, tokens]
    if not chosen.isfinite().all():
        raise RunError("The model's logits are not finite. Lower actor_rollout_ref.actor.optim.lr, or use float32.")
    masks = _kept_ids(log_probs) if sampling.records_mask else [None] * len(log_probs)
    return list(map(Choice, tokens.tolist(), chosen.tolist(), (masks[row] for row in rows)))


def _kept_ids(log_probs: Tensor) -> list[np.ndarray]:
    """Return, for each row, the ids that truncation kept."""
    rows, ids = (log_probs > -torch.inf).nonzero().T.cpu().numpy()
    return np.split(ids.astype(np.int32), rows.searchsorted(np.arange(1, len(log_probs))))


def _distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """Return the log-probs after the ban, temperature, min-p, top-k and top-p. A token that is cut off has -inf."""
    if sampling.banned_ids:
        logits = logits.index_fill(-1, torch.tensor(sampling.banned_ids, device=logits.device), -torch.inf)
    if sampling.temperature == 0:
        return log_softmax(logits)
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if sampling.min_p:  # before the others, as in vLLM
        logits = logits.masked_fill(logits < logits.amax(-1, keepdim=True) + math.log(sampling.min_p), -torch.inf)
    if 0 < sampling.top_k < logits.shape[-1]:
        outside = _outside_top_k(logits, sampling.top_k, breaks_ties=sampling.records_mask)
        logits = logits.masked_fill(outside, -torch.inf)
    if sampling.top_p < 1:
        ordered, order = softmax(logits).sort(descending=True, stable=True)
        beyond = running_sum(ordered) - ordered >= sampling.top_p  # the likelier tokens already reach top_p
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return log_softmax(logits)


def _outside_top_k(logits: Tensor, top_k: int, breaks_ties: bool) -> Tensor:
    """Return a mask of the tokens that top-k cuts off.

    Tokens that tie with the k-th are all kept. With `breaks_ties`, only the lowest ids among them are, up to k in all.
    """
    kth = logits.topk(top_k).values[:, -1:]
    outside = logits < kth
    if breaks_ties:
        tied = logits == kth
        room = top_k - (logits > kth).sum(-1, keepdim=True)
        outside |= tied & (tied.cumsum(-1, dtype=torch.int32) > room)
    return outside


def _invert_cdf(log_probs: Tensor, rows: list[int], uniforms: list[float]) -> Tensor:
    """Return, for each entry of `rows`, the token at which the cumulative probability passes its uniform number.

    A block of tokens is chosen first, and then a token in it. That avoids a cumulative sum over the whole vocabulary.
    """
    probabilities = log_probs.exp()
    if padding := -probabilities.shape[1] % _BLOCK_TOKENS:
        probabilities = F.pad(probabilities, (0, padding))
    blocks = probabilities.view(len(log_probs), -1, _BLOCK_TOKENS)
    block, within = _choose(row_sum(blocks)[rows], torch.tensor(uniforms, dtype=torch.float64, device=blocks.device))
    tokens = block * _BLOCK_TOKENS + _choose(blocks[rows, block], within)[0]
    return tokens.clamp_(max=log_probs.shape[1] - 1)  # logits that are not finite can lead into the padding


def _choose(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry that each uniform number falls on, and how far into that entry, from 0 to 1.

    `weights` is [samples, entries] and `uniforms` is [samples]. An entry of weight 0 is never chosen.
    """
    edges = F.pad(running_sum(weights), (1, 0))
    targets = uniforms[:, None].clamp(max=1 - 2**-50) * edges[:, -1:]  # strictly below the total weight
    chosen = (torch.searchsorted(edges, targets, right=True) - 1).clamp_(0, weights.shape[1] - 1)
    low, high = edges.gather(1, chosen), edges.gather(1, chosen + 1)
    return chosen[:, 0], ((targets - low) / (high - low))[:, 0]
