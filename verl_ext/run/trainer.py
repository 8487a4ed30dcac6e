"""The one loop: collect, update, publish, record, validate, save. Synchronous training is its staleness 0."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from verl_ext.checkpoint.manifest import Checkpoint
from verl_ext.core.errors import Interrupted, WorkerLost
from verl_ext.core.progress import Progress
from verl_ext.run.collector import Collector
from verl_ext.run.journal import Journal
from verl_ext.run.saver import Saver
from verl_ext.run.schedule import Schedule
from verl_ext.run.stop import StopRequest
from verl_ext.run.validation import Validator
from verl_ext.runtime.workers import Workers
from verl_ext.system.timeline import span

logger = logging.getLogger(__name__)


@dataclass
class Trainer:
    progress: Progress
    schedule: Schedule
    workers: Workers
    collector: Collector
    validator: Validator
    saver: Saver
    journal: Journal
    stop: StopRequest
    wants_to_end: Callable[[dict[str, Any]], bool]
    """The user's callback."""
    _updating = False

    async def run(self, start: Checkpoint | None) -> None:
        for version in start.versions if start else ():
            await self.workers.weights.publish(version, start.folder if start else None)
        await self.stop.unless_requested(self._publish())
        if self.validator.settings.only:
            return await self._validate()
        self.stop.training = True
        try:
            await self._validate_if_due(last=self.schedule.is_over(self.progress.step))
            while not self._is_done and await self._step():
                if self.saver.is_due(self.progress):
                    self.journal.doing("saving")
                    self.journal.log(self.progress.step, await self.saver.save(self.progress))
            await self._validate_if_due(last=True)
            self.journal.conclude(self.progress, self.validator.has_stalled(self.progress))
        except Exception as error:
            if not self._updating and not isinstance(error, WorkerLost):
                await self._finish(export=not isinstance(error, Interrupted))
            elif self._updating and await self.workers.learners.are_as_before_update():  # else they are half-updated
                await self._save_after_failure()
            raise
        await self._finish(export=True)

    async def _step(self) -> bool:
        """Train on one batch. Return whether another step follows."""
        workers, journal, timings = self.workers, self.journal, dict[str, float]()
        self.collector.release(self.progress)
        journal.begin_step()
        with span("step", timings):
            with span("gen", timings):
                batch = await self.stop.unless_requested(self.collector.next_batch())
            journal.keep_record(self.progress.step + 1, batch or self.collector.buffer.batch)
            if batch is None:
                logger.info("The last epoch ended in mid-batch, with %s.", self.collector.buffer.batch.describe())
                return False
            journal.doing("updating")
            await self._make_room()
            self._updating = True
            update = await workers.learners.update(self.progress.step + 1, batch.episodes, self.progress.kl_coefficient)
            self.progress = replace(
                self.progress,
                step=self.progress.step + 1,
                cursor=self.progress.cursor + batch.counts["prompts_examined"],
                kl_coefficient=update.kl_coefficient,
                inexact=self.progress.inexact or journal.note_inexact(batch),
                streaks=batch.streaks.encode() if batch.streaks else None,
            )
            journal.doing("publishing weights")
            with span("update_weights", timings):
                await self._publish()
            await workers.store.clear(batch.keys)
        await journal.record_step(self.progress, batch, update, timings)
        self._updating = False
        await self._validate_if_due(last=self.schedule.is_over(self.progress.step))
        return not self.wants_to_end(journal.line) and not self._is_done

    @property
    def _is_done(self) -> bool:
        return self.schedule.is_over(self.progress.step) or self.validator.has_stalled(self.progress)

    async def _make_room(self) -> None:
        """Pause engines that must wait for the next version, and drop the one that they are done with."""
        if self.schedule.takes_turns or self.schedule.settings.shares_gpus:
            await self.workers.replicas.use(None)
        elif self.workers.weights.needs_learners:  # or the engines would wait out the update for their next version
            await self.workers.replicas.settle()
        if self.schedule.takes_turns:  # now, since Ray frees it too late for the next version to take its place
            await self.workers.weights.withdraw(self.progress.step + 1)

    async def _publish(self) -> None:
        await self.workers.weights.withdraw(self.schedule.version_for(self.progress.step + 1))
        await self.workers.weights.publish(self.progress.step)
        if self.schedule.engines_follow_the_learner and not self.stop.requested.is_set():
            await self.workers.replicas.use(self.progress.step)

    async def _validate_if_due(self, last: bool) -> None:
        if self.validator.is_due(self.progress, last):
            await self._validate()

    async def _validate(self) -> None:
        step = self.progress.step
        self.journal.doing("validating")
        metrics, groups = await self.stop.unless_requested(self.validator.run(step))
        self.journal.record_validation(step, metrics, groups)
        self.progress = replace(self.progress, validated_step=step, best=self.validator.best(self.progress, metrics))

    async def _finish(self, export: bool) -> None:
        self.journal.doing("saving")
        await self.collector.stop()
        if self.progress.step:
            await self.saver.save_last(self.progress, export and not self.stop.requested.is_set())

    async def _save_after_failure(self) -> None:
        try:
            await self._finish(export=False)
        except Exception as error:  # the first error is the one to report
            logger.warning("Step %d could not be saved after the failure: %s", self.progress.step, error)

    def activity(self) -> str:
        """What the loop is waiting for."""
        detail = f" ({self.collector.buffer.describe()})" if self.journal.activity == "sampling" else ""
        return f"{self.journal.activity} after step {self.progress.step}{detail}"
