"""On-policy distillation: a frozen teacher scores the tokens that the policy sampled, and the policy follows it."""

from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from verl_ext.algorithms.group_filter import Verdict
from verl_ext.algorithms.kl import kl_estimate
from verl_ext.algorithms.losses import Aggregation, LossInputs, vanilla
from verl_ext.algorithms.policy_gradient import PolicyGradient, token_weights, weighted_sum
from verl_ext.algorithms.sample import Sample, joined
from verl_ext.algorithms.stats import Gather, Stats
from verl_ext.config import schema
from verl_ext.config.settings import AlgorithmSettings
from verl_ext.core.errors import UserError
from verl_ext.core.summaries import Group, Summary
from verl_ext.kernels.prefix_tree import TokenSequence


class Distillation(PolicyGradient):
    """The policy-gradient algorithm plus a divergence from a teacher, which may also be the only loss."""

    def __init__(self, settings: AlgorithmSettings, around_user_code: AbstractContextManager) -> None:
        super().__init__(settings, around_user_code)
        assert settings.distillation
        self._distillation = settings.distillation

    def judge(self, group: Group, final_rewards: list[float] | None = None) -> Verdict:
        if episodes := group.included_episodes:
            teacher_number(self._distillation, episodes[0].teacher)  # raises on an unknown key, before any training
        return super().judge(group, final_rewards)

    def prepare(
        self, samples: list[Sample], batch: list[Summary], kl_coefficient: float, gather: Gather, stats: Stats
    ) -> None:
        super().prepare(samples, batch, kl_coefficient, gather, stats)
        if self._distillation.is_only_loss:
            for sample in samples:
                sample["advantages"] = torch.zeros_like(sample["advantages"])

    def has_gradient(self, sample: Sample) -> bool:
        return bool(sample["mask"].any())

    def sequences(self, sample: Sample) -> list[TokenSequence]:
        """With a top-k loss, the teacher's likeliest tokens become further targets at each sampled token's position."""
        if not self._distillation.top_k:
            return sample.sequences
        others = sample["teacher_tokens"].split([len(sequence.targets) for sequence in sample.sequences])
        return [
            sequence.with_more_targets(more.numpy()) for sequence, more in zip(sample.sequences, others, strict=True)
        ]

    def policy_loss(
        self,
        samples: list[Sample],
        log_probs: Tensor,
        entropy: Tensor,
        full_log_probs: Tensor | None = None,
        *,
        aggregation: Aggregation,
        stats: Stats,
    ) -> Tensor:
        options = self._distillation.distillation_loss
        # Each sampled token has a row: column 0 is the token itself, and the others are the teacher's top tokens.
        width = self._distillation.top_k + 1
        log_probs, entropy = log_probs.view(-1, width), entropy.view(-1, width)
        full = log_probs if full_log_probs is None else full_log_probs.view_as(log_probs)
        full_at_sampled = None if full_log_probs is None else full[:, 0]
        inputs, importance = self._loss_inputs(samples, log_probs[:, 0], entropy[:, 0], full_at_sampled, stats)
        per_token = self._divergence(samples, inputs, full[:, 1:], stats)
        if limit := options.loss_max_clamp:
            per_token = per_token.clamp(-limit, limit)
        stats.add("distillation/abs_loss", per_token.abs(), inputs.mask)
        if options.use_policy_gradient:
            as_advantages = replace(
                inputs,
                advantages=-per_token.detach(),
                clip_low=options.clip_ratio_low,
                clip_high=options.clip_ratio_high,
            )
            per_token = vanilla(as_advantages)[0] * importance
        loss = weighted_sum(per_token, token_weights(samples, aggregation, log_probs.device) * inputs.mask)
        stats.add("sum/distillation/loss", loss)
        weight = 1.0 if self._distillation.is_only_loss else options.distillation_loss_coef
        return self._task_loss(samples, inputs, importance, aggregation, stats) + weight * loss

    def _divergence(self, samples: list[Sample], inputs: LossInputs, policy_top: Tensor, stats: Stats) -> Tensor:
        """Return each token's divergence from the teacher.

        Without `top_k`, it is an estimate of KL(policy || teacher) from the sampled token. With `top_k`, it is the part
        of KL(teacher || policy) that falls on the teacher's top tokens. `policy_top` is [tokens, top_k], and holds the
        policy's log-probs of those.
        """
        teacher = joined(samples, "teacher_log_probs", policy_top.device)
        stats.add("distillation/kl", inputs.full_log_probs - teacher, inputs.mask)
        if not self._distillation.top_k:
            return kl_estimate(inputs.full_log_probs, teacher, self._distillation.distillation_loss.loss_mode)
        teacher_top = joined(samples, "teacher_top_log_probs", policy_top.device)
        stats.add("distillation/student_mass", policy_top.exp().sum(1), inputs.mask)
        stats.add("distillation/teacher_mass", teacher_top.exp().sum(1), inputs.mask)
        if (floor := self._distillation.distillation_loss.log_prob_min_clamp) is not None:
            teacher_top, policy_top = teacher_top.clamp(min=floor), policy_top.clamp(min=floor)
        return (teacher_top.exp() * (teacher_top - policy_top)).sum(1).clamp(min=0)


def teacher_number(settings: schema.Distillation, key: str) -> int:
    """Return the index of the teacher with this key. A single teacher serves every key."""
    if len(settings.teacher_keys) == 1:
        return 0
    if key not in settings.teacher_keys:
        raise UserError(
            f"No teacher has the key '{key}', which rows have in the column that distillation.teacher_key names. "
            f"Add one to distillation.teacher_models; the keys there are: {', '.join(settings.teacher_keys)}."
        )
    return settings.teacher_keys.index(key)
