"""On-policy distillation: a frozen teacher scores the tokens that the policy sampled, and the policy follows it."""

from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from verl_ext.algorithms.group_filter import Verdict
from verl_ext.algorithms.kl import kl_estimate
from verl_ext.algorithms.losses import Aggregation, LossInputs, vanilla
from verl_ext.algorithms.policy_gradient import PolicyGradient, token_weights, weighted_sum
from verl_ext.algorithms.sample import Sample, joined
from verl_ext.algorithms.stats import Gather, Stats
from verl_ext.config.settings import AlgorithmSettings, DistillationSettings
from verl_ext.core.errors import UserError
from verl_ext.core.summaries import Group, Summary
from verl_ext.kernels.prefix_tree import TokenSequence


class Distillation(PolicyGradient):
    def __init__(self, settings: AlgorithmSettings, around_user_code: AbstractContextManager) -> None:
        super().__init__(settings, around_user_code)
        assert settings.distillation
        self._own = settings.distillation

    def judge(self, group: Group, final_rewards: list[float] | None = None) -> Verdict:
        for episode in group.counted[:1]:
            teacher_number(self._own, episode.teacher)
        return super().judge(group, final_rewards)

    def prepare(
        self, samples: list[Sample], batch: list[Summary], kl_coefficient: float, gather: Gather, stats: Stats
    ) -> None:
        super().prepare(samples, batch, kl_coefficient, gather, stats)
        for sample in samples if self._own.stands_alone else ():
            sample["advantages"] = torch.zeros_like(sample["advantages"])

    def has_gradient(self, sample: Sample) -> bool:
        return bool(sample["mask"].any())

    def sequences(self, sample: Sample) -> list[TokenSequence]:
        """After each sampled token, the teacher's likeliest ones are targets at the same position."""
        if not (count := self._own.top_k):
            return sample.sequences
        others = sample["teacher_tokens"].split([len(own.targets) for own in sample.sequences])
        return [
            TokenSequence(own.inputs, own.predictors.repeat(count + 1), np.column_stack([own.targets, more]).ravel())
            for own, more in zip(sample.sequences, others, strict=True)
        ]

    def policy_loss(
        self, samples: list[Sample], log_probs: Tensor, entropy: Tensor, *, aggregation: Aggregation, stats: Stats
    ) -> Tensor:
        own = self._own
        log_probs, entropy = log_probs.view(-1, own.top_k + 1), entropy.view(-1, own.top_k + 1)
        inputs, importance = self._loss_inputs(samples, log_probs[:, 0], entropy[:, 0], stats)
        per_token = self._divergence(samples, inputs, log_probs[:, 1:], stats)
        per_token = per_token.clamp(-own.most_loss, own.most_loss) if own.most_loss else per_token
        stats.add("distillation/abs_loss", per_token[inputs.mask].abs())
        if own.as_advantage:
            pushed = replace(inputs, advantages=-per_token.detach(), clip_low=own.clip_low, clip_high=own.clip_high)
            per_token = vanilla(pushed)[0] * importance
        loss = weighted_sum(per_token, token_weights(samples, aggregation, log_probs.device) * inputs.mask)
        stats.add("sum/distillation/loss", loss)
        return self._task_loss(samples, inputs, importance, aggregation, stats) + own.weight * loss

    def _divergence(self, samples: list[Sample], inputs: LossInputs, at_top: Tensor, stats: Stats) -> Tensor:
        teacher = joined(samples, "teacher_log_probs", at_top.device)
        stats.add("distillation/kl", (inputs.log_probs - teacher)[inputs.mask])
        if not self._own.top_k:
            return kl_estimate(inputs.log_probs, teacher, self._own.estimator)
        top = joined(samples, "teacher_top_log_probs", at_top.device)
        stats.add("distillation/student_mass", at_top.exp().sum(1)[inputs.mask])
        stats.add("distillation/teacher_mass", top.exp().sum(1)[inputs.mask])
        if (floor := self._own.least_log_prob) is not None:
            top, at_top = top.clamp(min=floor), at_top.clamp(min=floor)
        return (top.exp() * (top - at_top)).sum(1).clamp(min=0)


def teacher_number(settings: DistillationSettings, key: str) -> int:
    if len(settings.teacher_keys) == 1:
        return 0
    if key not in settings.teacher_keys:
        raise UserError(
            f"No teacher has the key '{key}', which rows have in the column that distillation.teacher_key names. "
            f"Add one to distillation.teacher_models; the keys there are: {', '.join(settings.teacher_keys)}."
        )
    return settings.teacher_keys.index(key)
