"""From scores to token rewards, loss masks, importance weights and advantages, across ranks."""

from collections import defaultdict

import torch

from verl_ext.algorithms import advantages as estimators
from verl_ext.algorithms.correction import accepted_tokens, importance_weights
from verl_ext.algorithms.kl import kl_estimate
from verl_ext.algorithms.sample import Sample
from verl_ext.algorithms.stats import Stats
from verl_ext.config.correction import parse_rejection, parse_weight_threshold
from verl_ext.config.plan import Plan
from verl_ext.core.errors import UserError
from verl_ext.core.records import Tag
from verl_ext.learner.ranks import Ranks


class Correction:
    """The configured off-policy correction."""

    def __init__(self, plan: Plan) -> None:
        self.settings = plan.config.algorithm.rollout_correction
        self._rules, self._bounds = parse_rejection(self.settings), parse_weight_threshold(self.settings)
        bypass = self.settings.bypass_mode
        # In bypass mode PPO's own ratio is already the importance weight.
        self.level = None if bypass and self.settings.loss_type == "ppo_clip" else plan.importance_level
        self.rejects = bool(self._rules or self.settings.rollout_token_veto_threshold)
        self.normalises = bool(self.level and self.settings.rollout_is_batch_normalize)

    def accepted(self, log_ratio: torch.Tensor) -> torch.Tensor:
        return accepted_tokens(log_ratio, self._rules, self.settings.rollout_token_veto_threshold)

    def weights(self, log_ratio: torch.Tensor) -> torch.Tensor:
        return importance_weights(log_ratio, self.level, *self._bounds) if self.level else torch.ones_like(log_ratio)

    def mean_weight(self, samples: list[Sample], ranks: Ranks) -> float:
        stats = Stats()
        for sample in samples:
            weights = self.weights(sample["old_log_probs"] - sample["rollout_log_probs"])
            stats.add("weights", weights if self.level == "token" else weights[:1])
        mean = stats.pooled(ranks)["weights"].mean
        return mean if mean > 1e-8 else 1.0


def add_mask(sample: Sample, plan: Plan, correction: Correction, stats: Stats) -> None:
    sample["mask"] = torch.full(
        sample["response"].shape, not (plan.config.actor.mask_truncated and sample.tag.truncated)
    )
    if correction.rejects and not correction.settings.bypass_mode:
        accepted = correction.accepted(sample["old_log_probs"] - sample["rollout_log_probs"])
        stats.add("rollout_corr/rollout_rs_masked_fraction", ~accepted)
        sample["mask"] &= accepted


def add_rewards(sample: Sample, plan: Plan, kl_coefficient: float, stats: Stats) -> None:
    sample["rewards"] = torch.zeros(len(sample["response"]), dtype=torch.float64)
    sample["rewards"][-1] = sample.tag.score
    if plan.config.algorithm.use_kl_in_reward:
        kl = kl_estimate(sample["old_log_probs"], sample["ref_log_probs"], plan.config.algorithm.kl_penalty).double()
        sample["rewards"] -= kl_coefficient * kl
        stats.add("actor/reward_kl_penalty", kl.mean())


def add_advantages(
    samples: list[Sample], tags: list[Tag], plan: Plan, ranks: Ranks, custom: estimators.GroupEstimator | None
) -> None:
    """`tags` is the whole batch and `samples` this rank's share, which may hold only part of a group."""
    algorithm = plan.config.algorithm
    name = algorithm.adv_estimator
    if name == "gae":
        for sample in samples:
            values = sample["values"].double()
            sample["advantages"] = estimators.gae(sample["rewards"], values, algorithm.gamma, algorithm.lam)
            sample["returns"] = sample["advantages"] + values
    elif name == "reinforce_plus_plus":
        for sample in samples:
            sample["advantages"] = sample["returns"] = estimators.discounted_sums(sample["rewards"], algorithm.gamma)
    else:
        grpo = estimators.grpo if algorithm.norm_adv_by_std_in_grpo else estimators.centred
        estimator = custom or {"grpo": grpo, "rloo": estimators.rloo}.get(name, estimators.centred)
        by_key = _group_advantages(samples, tags, ranks, estimator)
        for sample in samples:
            sample["advantages"] = sample["returns"] = torch.full_like(sample["rewards"], by_key[sample.tag.key])
    if name in ("gae", "reinforce_plus_plus", "reinforce_plus_plus_baseline"):
        stats = Stats()
        for sample in samples:
            stats.add("raw", sample["advantages"][sample["mask"]])
        raw = stats.pooled(ranks)["raw"]
        for sample in samples:
            sample["advantages"] = estimators.whiten(sample["advantages"], raw.count, raw.total, raw.squares)


def _group_advantages(
    samples: list[Sample], tags: list[Tag], ranks: Ranks, estimator: estimators.GroupEstimator
) -> dict[str, float]:
    own = {sample.tag.key: sample["rewards"].sum().item() for sample in samples}
    rewards = {key: reward for share in ranks.gather(own) for key, reward in share.items()}
    groups, by_key = defaultdict(list), dict[str, float]()
    for tag in tags:
        groups[tag.draw].append(tag.key)
    for keys in groups.values():
        values = torch.as_tensor(estimator(torch.tensor([rewards[key] for key in keys], dtype=torch.float64)))
        if values.shape != (len(keys),) or not values.isfinite().all():
            raise UserError(f"algorithm.adv_estimator must return one finite number an answer, but returned {values}.")
        by_key |= dict(zip(keys, values.tolist(), strict=True))
    return by_key
