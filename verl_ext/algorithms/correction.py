"""Off-policy correction for one answer. `log_ratio` is the trained policy's log-prob minus the engine's."""

import math

import torch
from torch import Tensor

from verl_ext.algorithms.kl import clamp_log_ratio
from verl_ext.config.settings import Rejection


def importance_weights(log_ratio: Tensor, level: str, low: float | None, high: float) -> Tensor:
    """Return each token's importance weight, truncated at `high`.

    With a `low` too, weights outside the range become zero instead.
    """
    if level != "token":  # every token gets the ratio of the whole answer
        log_ratio = log_ratio.sum().expand_as(log_ratio)
    weights = clamp_log_ratio(log_ratio).exp()
    if low is None:
        return weights.clamp(max=high)
    in_range = (weights >= low) & (weights <= high)
    return weights * in_range


def accepted_tokens(log_ratio: Tensor, rules: list[Rejection], veto: float | None) -> Tensor:
    """Return which tokens pass every rejection rule. One ratio below `veto` rejects the whole answer."""
    bounded = clamp_log_ratio(log_ratio)
    estimates = {"k1": -bounded, "k2": bounded**2 / 2, "k3": bounded.exp() - 1 - bounded}
    accepted = torch.ones_like(log_ratio, dtype=torch.bool)
    for rule in rules:
        kl = estimates[rule.estimator]
        value = {"token": kl, "seq_sum": kl.sum(), "seq_mean": kl.mean(), "seq_max": kl.max()}[rule.level]
        accepted &= (value >= rule.low) & (value <= rule.high)
    if veto:
        accepted &= log_ratio.min() >= math.log(veto)
    return accepted
