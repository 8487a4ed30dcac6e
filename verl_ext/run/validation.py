"""Playing and scoring the validation tasks."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from verl_ext.checkpoint.record import Record
from verl_ext.config.settings import ValidationSettings
from verl_ext.core.errors import RewardFailures, UserError
from verl_ext.core.progress import Progress
from verl_ext.core.summaries import Group
from verl_ext.core.task import Task
from verl_ext.system.concurrency import together
from verl_ext.system.timeline import span
from verl_ext.tracking.validation import Answer, validation_metrics


@dataclass
class Validator:
    settings: ValidationSettings
    size: int
    """Of the validation set; 0 if there is none."""
    tasks: Callable[[int], Awaitable[Task]]
    play: Callable[[Task, bool], Awaitable[Group]]
    """Takes a task, and whether to transcribe its episodes."""
    engines_at: Callable[[int], AbstractAsyncContextManager[None]]
    record: Record | None = None
    """Of the run that this one replays. Only its validations can be repeated."""

    def is_due(self, progress: Progress, last: bool) -> bool:
        step, every = progress.step, self.settings.every
        periodic = bool(every) and step % every == 0 if step else self.settings.first
        is_possible = self.size > 0 and (not self.record or self.record.has_validation(step))
        return (last or periodic) and is_possible and progress.validated_step != step

    def has_stalled(self, progress: Progress) -> bool:
        best, patience = progress.best, self.settings.patience
        if not patience or best.get("metric") != self.settings.best_metric:
            return False
        return (progress.validated_step or 0) - best["step"] >= patience * self.settings.every

    async def run(self, step: int) -> tuple[dict[str, float], list[Group]]:
        with span("testing", timing := dict[str, float]()):
            answers, groups = await self.answer(step)
            metrics = validation_metrics(answers)
        if any(episode.activity for group in groups for episode in group.counted):
            turns = [episode.turns for group in groups for episode in group.counted]
            figures = {"min": min(turns), "max": max(turns), "mean": sum(turns) / len(turns)}
            metrics |= {f"val-aux/num_turns/{name}": value for name, value in figures.items()}
        return metrics | timing, groups

    async def answer(self, version: int) -> tuple[list[Answer], list[Group]]:
        places, questions = asyncio.Semaphore(self.settings.concurrency), {}

        async def play(draw: int) -> Group:
            async with places:
                task = await self.tasks(draw)
                task = replace(task, record=self.record.of_validation(version, draw)) if self.record else task
                questions[draw] = hashlib.sha256(repr((task.token_ids, task.ground_truth)).encode()).hexdigest()
                return await self.play(task, draw < self.settings.dumped_groups)

        async with self.engines_at(version):
            groups = await together(map(play, range(self.size)))
        return _answers(groups, questions), groups

    def best(self, progress: Progress, metrics: dict[str, float]) -> dict[str, Any]:
        """The best validation so far, now that this step's is known."""
        name, best, sign = self.settings.best_metric, progress.best, -1 if self.settings.best_is_lowest else 1
        if name and name not in metrics:
            raise UserError(
                f"trainer.keep_best_metric={name} is no validation metric. Choose from: {', '.join(metrics)}."
            )
        if name and progress.step and (best.get("metric") != name or sign * metrics[name] > sign * best["value"]):
            return {"metric": name, "step": progress.step, "value": metrics[name]}
        return best


def failure_warnings(groups: list[Group]) -> dict[str, str]:
    rewards, warnings = [episode.reward for group in groups for episode in group.episodes], {}
    if errors := [reward.error for reward in rewards if reward.error and not reward.left_out]:
        warnings["validation_failures"] = (
            f"{len(errors)} validation answers could not be scored, and count as wrong:\n{errors[0]}"
        )
    if errors := [reward.error for reward in rewards if reward.error and reward.left_out]:
        warnings["validation_left_out"] = (
            f"{len(errors)} validation episodes failed outside the model, and are left out:\n{errors[0]}"
        )
    return warnings


def _answers(groups: list[Group], questions: dict[int, str]) -> list[Answer]:
    """An answer that could not be scored counts as the worst that could, and as wrong."""
    rewards = [episode.reward for group in groups for episode in group.counted]
    if 2 * len(rewards) < sum(len(group.episodes) for group in groups):
        first = next(own.reward.error for group in groups for own in group.episodes if own.reward.left_out)
        raise RewardFailures(f"Most validation episodes failed outside the model. The first failure:\n{first}")
    scored = [reward for reward in rewards if not reward.error]
    if 2 * len(scored) < len(rewards):
        first = next(reward.error for reward in rewards if reward.error)
        raise RewardFailures(
            f"Scoring failed for {len(rewards) - len(scored)} of {len(rewards)} validation answers. Fix the reward "
            f"function or raise reward.timeout_s. The first failure:\n{first}"
        )
    worst = min((reward.score for reward in scored), default=0.0)
    wrong = {"acc": 0.0} if any(isinstance(reward.extras.get("acc"), Real) for reward in scored) else {}
    return [
        Answer(
            group.draw,
            group.data_source,
            score=worst if episode.reward.error else episode.reward.score,
            extras=wrong if episode.reward.error else episode.reward.extras,
            question=questions[group.draw],
        )
        for group in groups
        for episode in group.counted
    ]
