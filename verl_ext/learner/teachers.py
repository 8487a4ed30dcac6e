"""Having each episode's teacher score it. Teachers are sharded over the learners, as a reference is."""

import torch
from torch import Tensor

from verl_ext.algorithms.distillation import teacher_number
from verl_ext.algorithms.sample import Sample, fill
from verl_ext.config.settings import DistillationSettings
from verl_ext.core.summaries import Summary
from verl_ext.learner.sharded_model import ShardedModel


def consult_teachers(
    teachers: list[ShardedModel], settings: DistillationSettings, batch: list[Summary], samples: list[Sample], rows: int
) -> None:
    """`rows` are those of the policy's head. Models with one tokenizer may pad it differently."""

    def likeliest(log_probs: Tensor) -> Tensor:
        values, tokens = log_probs[:, :rows].topk(settings.top_k)
        return torch.cat([values, tokens.to(values.dtype)], 1)  # float32 holds every id below 2**24

    def keep(part: list[Sample], log_probs: Tensor, _: Tensor, top: Tensor | None = None) -> None:
        fill(part, "teacher_log_probs", log_probs)
        if top is not None:
            fill(part, "teacher_top_log_probs", top[:, : settings.top_k])
            fill(part, "teacher_tokens", top[:, settings.top_k :].long())

    for number in sorted({teacher_number(settings, episode.teacher) for episode in batch}):  # alike on every rank
        own = [sample for sample in samples if teacher_number(settings, sample.summary.teacher) == number]
        teachers[number].run(own, keep, reading=likeliest if settings.top_k else None)
