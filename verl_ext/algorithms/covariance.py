"""Choosing the tokens that the losses `clip_cov` and `kl_cov` treat specially.

verl chooses within each micro-batch, by the current log-probs. Here the choice is made for the whole mini-batch, by the
old policy's, so that packing and the rank count do not change the gradient.
"""

import torch
from torch import Tensor

from verl_ext.algorithms.sample import Sample
from verl_ext.algorithms.stats import Gather, Stats
from verl_ext.config.schema import PolicyLoss
from verl_ext.core.seeding import derive_seed


def choose_tokens(samples: list[Sample], column: str, loss: str, options: PolicyLoss, gather: Gather) -> None:
    """Give each sample a mask `chosen`, by the covariance of its advantages with the log-probs in `column`."""
    stats = Stats()
    for sample in samples:
        stats.add("advantages", sample["advantages"][sample["mask"]])
        stats.add("log_probs", sample[column][sample["mask"]])
    stats = stats.pooled(gather)
    share = options.clip_cov_ratio if loss == "clip_cov" else options.kl_cov_ratio
    count = max(int(share * stats["advantages"].count), 1)
    candidates = []  # (-priority, episode, position), so that the highest priority sorts first
    for sample in samples:
        covariance = (sample["advantages"] - stats["advantages"].mean) * (sample[column] - stats["log_probs"].mean)
        priorities = _random_priorities(sample, covariance, options) if loss == "clip_cov" else covariance
        values, positions = priorities.masked_fill(~sample["mask"], -torch.inf).sort(descending=True, stable=True)
        best = zip(values[:count].tolist(), positions[:count].tolist(), strict=True)
        candidates += [(-value, _identity(sample), position) for value, position in best if value > -torch.inf]
        sample["chosen"] = torch.zeros_like(sample["mask"])
    # The best `count` tokens of all ranks are among the best `count` of each.
    by_rank = gather(sorted(candidates)[:count])
    winners = sorted(candidate for rank_candidates in by_rank for candidate in rank_candidates)[:count]
    local_samples = {_identity(sample): sample for sample in samples}
    for _, identity, position in winners:
        if identity in local_samples:
            local_samples[identity]["chosen"][position] = True


def _random_priorities(sample: Sample, covariance: Tensor, options: PolicyLoss) -> Tensor:
    """`clip_cov` chooses at random among the tokens whose covariance lies within its bounds."""
    generator = torch.Generator().manual_seed(derive_seed(*_identity(sample), sample.summary.token_checksum))
    priorities = torch.rand(sample.length, generator=generator, dtype=torch.float64)
    return priorities.masked_fill((covariance <= options.clip_cov_lb) | (covariance >= options.clip_cov_ub), -torch.inf)


def _identity(sample: Sample) -> tuple[int, int]:
    return sample.summary.draw, sample.summary.sibling
