"""Choosing the next token from logits with a uniform number, which makes the choice a sample's own."""

from collections import defaultdict

import torch
from torch import Tensor

from verl_ext.errors import RunError
from verl_ext.rollout.engine import Sampling


def choose_tokens(
    logits: Tensor, rows: list[int], uniforms: list[float], sampling: Sampling
) -> list[tuple[int, float]]:
    """Return a token and its log-prob for each entry of `rows`. Several entries may name one row of `logits`."""
    log_probs = _distribution(logits, sampling)
    tokens = _invert_cdf(log_probs, rows, uniforms) if sampling.temperature else log_probs.argmax(-1)[rows]
    chosen = log_probs[rows, tokens]
    if not chosen.isfinite().all():
        raise RunError("The model's logits are not finite. Lower actor_rollout_ref.actor.optim.lr, or use float32.")
    return list(zip(tokens.tolist(), chosen.tolist(), strict=True))


def _distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    if sampling.temperature == 0:
        return logits.log_softmax(-1)
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        ordered, order = logits.softmax(-1).sort(descending=True, stable=True)
        beyond = ordered.double().cumsum(-1) - ordered >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return logits.log_softmax(-1)


def _invert_cdf(log_probs: Tensor, rows: list[int], uniforms: list[float]) -> Tensor:
    by_row: defaultdict[int, list[float]] = defaultdict(list)
    columns = []
    for row, uniform in zip(rows, uniforms, strict=True):
        columns.append(len(by_row[row]))
        by_row[row].append(uniform)
    width = max(columns) + 1
    padded = [by_row[row] + [0.0] * (width - len(by_row[row])) for row in range(len(log_probs))]
    cdf = log_probs.exp().double().cumsum_(-1)  # in float32 the rare tokens would be lost
    targets = torch.tensor(padded, dtype=torch.float64, device=cdf.device) * cdf[:, -1:]
    return torch.searchsorted(cdf, targets, right=True)[rows, columns].clamp_(max=cdf.shape[-1] - 1)
