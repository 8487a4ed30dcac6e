"""Off-policy correction for one answer. `log_ratio` is the trained policy's log-prob minus the engine's."""

import math

import torch
from torch import Tensor

from verl_ext.config.settings import Rejection


def importance_weights(log_ratio: Tensor, level: str, low: float | None, high: float) -> Tensor:
    """Return each token's importance weight, truncated at `high`.

    With a `low` too, weights outside the range become zero.
    """
    weights = (log_ratio if level == "token" else log_ratio.sum().expand_as(log_ratio)).clamp(-20, 20).exp()
    return weights.clamp(max=high) if low is None else weights * ((weights >= low) & (weights <= high))


def accepted_tokens(log_ratio: Tensor, rules: list[Rejection], veto: float | None) -> Tensor:
    """Return which tokens pass every rejection rule. None do if any token's ratio is below `veto`."""
    bounded = log_ratio.clamp(-20, 20)
    estimates = {"k1": -bounded, "k2": bounded**2 / 2, "k3": bounded.exp() - 1 - bounded}
    accepted = torch.ones_like(log_ratio, dtype=torch.bool)
    for rule in rules:
        value = estimates[rule.estimator]
        value = {"token": value, "seq_sum": value.sum(), "seq_mean": value.mean(), "seq_max": value.max()}[rule.level]
        accepted &= (value >= rule.low) & (value <= rule.high)
    return accepted & (log_ratio.min() >= math.log(veto)) if veto else accepted
