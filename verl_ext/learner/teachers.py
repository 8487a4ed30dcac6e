"""Having each episode's teacher score it. Teachers are sharded over the learners, as a reference is."""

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
    """None if it ends its answers as the policy does."""

    def score(self, samples: list[Sample], top_k: int, rows: int) -> None:
        """`rows` are those of the policy's head. Models with one tokenizer may pad it differently."""
        stops = self.stop_tokens

        def read(log_probs: Tensor) -> Tensor:
            values, tokens = (stops.merged(log_probs) if stops and top_k else log_probs)[:, :rows].topk(top_k)
            ending = [stops.of_ending(log_probs)[:, None]] if stops else []
            return torch.cat([values, tokens.to(values.dtype), *ending], 1)  # float32 holds every id below 2**24

        def keep(part: list[Sample], scores: Scores) -> None:
            log_probs, more = scores.main, scores.reduced
            if more is not None and stops:
                log_probs = stops.of_sampled(part, log_probs, more[:, -1])
            if more is not None and top_k:
                fill(part, "teacher_top_log_probs", more[:, :top_k])
                fill(part, "teacher_tokens", more[:, top_k : 2 * top_k].long())
            fill(part, "teacher_log_probs", log_probs)

        self.model.run(samples, keep, reading=read if top_k or stops else None)


def consult_teachers(
    teachers: list[Teacher], settings: Distillation, batch: list[Summary], samples: list[Sample], rows: int
) -> None:
    for number in sorted({teacher_number(settings, episode.teacher) for episode in batch}):  # alike on every rank
        assigned = [sample for sample in samples if teacher_number(settings, sample.summary.teacher) == number]
        teachers[number].score(assigned, settings.top_k, rows)
