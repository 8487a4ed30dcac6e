"""Advantage estimators. Group estimators map a group's rewards to one advantage an answer."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from verl_ext.algorithms.spread import varies

GroupEstimator = Callable[[Tensor], Tensor]


def centred(rewards: Tensor) -> Tensor:
    """An answer without siblings keeps its reward; a flat group gets exactly zero."""
    if len(rewards) == 1:
        return rewards
    return rewards - rewards.mean() if varies(rewards.tolist()) else torch.zeros_like(rewards)


def grpo(rewards: Tensor) -> Tensor:
    return centred(rewards) / ((rewards.std() if len(rewards) > 1 else 1.0) + 1e-6)


def rloo(rewards: Tensor) -> Tensor:
    return centred(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def discounted_sums(values: Tensor, discount: float) -> Tensor:
    sums = accumulate(reversed(values.tolist()), lambda later, value: value + discount * later)
    return values.new_tensor(list(sums)).flip(0)


def gae(token_rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2015) for one answer, before whitening."""
    following = torch.cat([values[1:], values.new_zeros(1)])
    return discounted_sums(token_rewards + gamma * following - values, gamma * lam)


def whiten(values: Tensor, count: float, total: float, total_of_squares: float) -> Tensor:
    """Normalise by the moments of all the step's tokens, which may lie on other ranks."""
    mean = total / max(count, 1)
    variance = max(total_of_squares - count * mean**2, 0) / max(count - 1, 1)
    return (values - mean) / (variance + 1e-8) ** 0.5
