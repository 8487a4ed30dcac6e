"""Validation during training."""

from verl_ext.checkpoint.manifest import State
from verl_ext.config.plan import Plan
from verl_ext.core.records import Group
from verl_ext.core.task import Prompt
from verl_ext.data.stream import Datasets
from verl_ext.run.collector import Feed
from verl_ext.run.journal import Journal
from verl_ext.run.validation import answer_all, scored_answers
from verl_ext.runtime.workers import Fleet
from verl_ext.system.timeline import span
from verl_ext.tracking.validation import validation_metrics


class Validator:
    def __init__(self, plan: Plan, data: Datasets, fleet: Fleet, feed: Feed, journal: Journal, state: State) -> None:
        self._plan, self._fleet, self._feed, self._journal, self._state = plan, fleet, feed, journal, state
        self._prompts = data.validation

    def is_due(self, last: bool) -> bool:
        step, settings = self._state.step, self._plan.config.trainer
        periodic = settings.test_freq > 0 and step % settings.test_freq == 0 if step else settings.val_before_train
        return (last or periodic) and self._prompts is not None and self._state.validated_step != step

    async def run(self) -> dict[str, float]:
        self._journal.doing("validating")
        limit = self._plan.config.trainer.dump_prompts
        with span("testing", timing := dict[str, float]()):
            keys: list[str] = []
            try:
                groups = await self._answer(keys)
                await self._journal.dump("validation", groups if limit < 0 else groups[:limit])
            finally:
                await self._fleet.store.clear(keys)
            metrics = validation_metrics(scored_answers(groups))
        if failures := [tag.error for group in groups for tag in group.tags if tag.error]:
            message = f"{len(failures)} validation answers could not be scored, and count as wrong:\n{failures[0]}"
            self._journal.warn("validation_failures", message)
        self._state.validated_step = self._state.step
        return metrics | timing

    async def _answer(self, keys: list[str]) -> list[Group]:
        """`keys` grows as groups arrive, so that they can be cleared even if this is cut short."""

        async def produce(prompt: Prompt) -> Group:
            group = await self._fleet.rollouts.produce(prompt, validation=True)
            keys.extend(group.keys)
            return group

        assert self._prompts is not None
        async with self._feed.engines_at(self._state.step):
            return await answer_all(self._plan, self._prompts, produce)
