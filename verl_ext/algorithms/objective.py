"""The loss of one micro-batch, weighted so that the micro-batches of all ranks add up to the mini-batch's."""

import torch
from torch import Tensor

from verl_ext.algorithms import losses
from verl_ext.algorithms.estimation import Correction
from verl_ext.algorithms.kl import kl_estimate
from verl_ext.algorithms.losses import Aggregation, LossInputs, PolicyLoss
from verl_ext.algorithms.sample import Sample, fill, joined
from verl_ext.algorithms.stats import Stats
from verl_ext.config.plan import Plan
from verl_ext.core.errors import UserError


def _token_weights(samples: list[Sample], aggregation: Aggregation, device: torch.device) -> Tensor:
    return torch.cat([s["mask"] * aggregation.weight(int(s["mask"].sum())) for s in samples]).to(device)


def _total(values: Tensor, weights: Tensor) -> Tensor:
    return (values.masked_fill(weights == 0, 0) * weights).sum()


class PolicyObjective:
    def __init__(self, plan: Plan, correction: Correction, custom_loss: PolicyLoss | None) -> None:
        self._actor, self._correction = plan.config.actor, correction
        self._loss = custom_loss or losses.POLICY_LOSSES[self._actor.policy_loss.loss_mode]
        if correction.settings.bypass_mode and correction.settings.loss_type == "reinforce":
            self._loss = losses.reinforce
        self._only_advantages = not (custom_loss or self._actor.entropy_coeff or self._actor.use_kl_loss)

    def has_gradient(self, sample: Sample) -> bool:
        return bool(sample["mask"].any()) and (not self._only_advantages or bool(sample["advantages"].any()))

    def __call__(
        self,
        samples: list[Sample],
        log_probs: Tensor,
        entropy: Tensor,
        *,
        aggregation: Aggregation,
        mean_weight: float,
        stats: Stats,
    ) -> Tensor:
        actor, device = self._actor, log_probs.device
        # Where no separate pass ran, these weights are still the old policy.
        fill(samples, "old_log_probs", log_probs)
        fill(samples, "entropy", entropy)
        bypass = self._correction.settings.bypass_mode
        lengths = [len(sample["response"]) for sample in samples]
        rollout, mask = joined(samples, "rollout_log_probs", device), joined(samples, "mask", device)
        old = rollout if bypass else joined(samples, "old_log_probs", device)
        log_ratios = ((log_probs.detach() if bypass else old) - rollout).split(lengths)
        importance = torch.cat([self._correction.weights(ratio) for ratio in log_ratios]) / mean_weight
        if self._correction.level:
            stats.add("importance", importance[mask])
        if bypass and self._correction.rejects:
            accepted = torch.cat([self._correction.accepted(ratio) for ratio in log_ratios])
            stats.add("rollout_corr/rollout_rs_masked_fraction", ~accepted)
            mask = mask & accepted
        inputs = LossInputs(
            log_probs=log_probs,
            old_log_probs=old,
            advantages=joined(samples, "advantages", device).to(log_probs.dtype),
            mask=mask,
            lengths=lengths,
            clip_low=actor.clip_ratio_low or actor.clip_ratio,
            clip_high=actor.clip_ratio_high or actor.clip_ratio,
            clip_dual=actor.clip_ratio_c,
        )
        result = self._loss(inputs)
        per_token, figures = result if isinstance(result, tuple) else (result, {})
        if getattr(per_token, "shape", None) != log_probs.shape:
            raise UserError("policy_loss.loss_mode must return a tensor of one loss a token, shaped like log_probs.")
        for name, values in {**figures, "ppo_kl": old - log_probs}.items():
            stats.add(f"actor/{name}", values[mask])
        weights = _token_weights(samples, aggregation, device) * mask
        loss = _total(per_token * importance, weights)
        stats.add("sum/actor/pg_loss", loss)
        if actor.entropy_coeff:
            loss = loss - actor.entropy_coeff * _total(entropy, weights)
        if actor.use_kl_loss:
            kl = _total(kl_estimate(log_probs, joined(samples, "ref_log_probs", device), actor.kl_loss_type), weights)
            stats.add("sum/actor/kl_loss", kl)
            loss = loss + actor.kl_loss_coef * kl
        return loss


def critic_objective(
    samples: list[Sample], values: Tensor, *, clip: float, aggregation: Aggregation, stats: Stats
) -> Tensor:
    old, returns, mask = (joined(samples, column, values.device) for column in ("values", "returns", "mask"))
    per_token, clipped = losses.value_loss(values, old, returns.to(values.dtype), clip)
    loss = _total(per_token, _token_weights(samples, aggregation, values.device))
    stats.add("sum/critic/vf_loss", loss)
    stats.add("critic/vf_clipfrac", clipped[mask])
    stats.add("critic/vpred_mean", values[mask])
    return loss
