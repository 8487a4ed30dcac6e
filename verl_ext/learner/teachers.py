"""Scoring episodes with their teachers. Teachers are sharded over the learners, as a reference is."""

from dataclasses import dataclass

import torch
from torch import Tensor

from verl_ext.algorithms.distillation import teacher_number
from verl_ext.algorithms.sample import Sample, fill
from verl_ext.config.schema import Distillation
from verl_ext.core.summaries import Summary
from verl_ext.learner.network import Scores
from verl_ext.learner.sharded_model import ShardedModel
from verl_ext.learner.stop_tokens import StopTokens


@dataclass(frozen=True)
class Teacher:
    """A frozen model that scores the policy's tokens."""

    model: ShardedModel
    stop_tokens: StopTokens | None
    """The correction for its stop tokens, or None if it ends its answers as the policy does."""

    def score(self, samples: list[Sample], top_k: int, policy_vocabulary: int) -> None:
        """Give each sample the teacher's log-probs of the sampled tokens, and the teacher's `top_k` likeliest tokens.

        The top tokens are chosen within `policy_vocabulary`, since models with one tokenizer may pad their output
        layers differently.
        """
        stops = self.stop_tokens

        def reduce(log_probs: Tensor) -> Tensor:
            """Return, side by side, the `top_k` log-probs, their token ids and, with `stops`, the ending's log-prob."""
            candidates = stops.merged(log_probs) if stops and top_k else log_probs
            values, tokens = candidates[:, :policy_vocabulary].topk(top_k)
            del candidates  # it may be a copy of the whole chunk
            ending = [stops.ending_log_probs(log_probs)[:, None]] if stops else []
            return torch.cat([values, tokens.to(values.dtype), *ending], 1)  # float32 holds every id below 2**24

        def keep(part: list[Sample], scores: Scores) -> None:
            log_probs, reduced = scores.main, scores.reduced
            if reduced is not None and stops:
                log_probs = stops.correct_sampled(part, log_probs, reduced[:, -1])
            if reduced is not None and top_k:
                fill(part, "teacher_top_log_probs", reduced[:, :top_k])
                fill(part, "teacher_tokens", reduced[:, top_k : 2 * top_k].long())
            fill(part, "teacher_log_probs", log_probs)

        self.model.run(samples, keep, reducer=reduce if top_k or stops else None)


def score_with_teachers(
    teachers: list[Teacher], settings: Distillation, batch: list[Summary], samples: list[Sample], policy_vocabulary: int
) -> None:
    """Have each teacher that the batch needs score its samples.

    A pass is a collective, so a rank runs each of those teachers even if it has no samples for that one.
    """
    for number in sorted({teacher_number(settings, episode.teacher) for episode in batch}):  # the same on every rank
        assigned = [sample for sample in samples if teacher_number(settings, sample.summary.teacher) == number]
        teachers[number].score(assigned, settings.top_k, policy_vocabulary)
