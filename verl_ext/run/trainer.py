"""The one loop: collect, update, publish, validate, save. Synchronous training is its staleness 0."""

import logging
from pathlib import Path

from verl_ext.checkpoint.manifest import State
from verl_ext.config.plan import Plan
from verl_ext.core.errors import Interrupted, RunError, WorkerLost
from verl_ext.run.collector import Feed
from verl_ext.run.inputs import Inputs
from verl_ext.run.journal import Journal
from verl_ext.run.saver import Saver
from verl_ext.run.stop import StopRequest
from verl_ext.run.validator import Validator
from verl_ext.runtime.workers import Fleet
from verl_ext.system.timeline import span
from verl_ext.tracking.tracker import Tracker

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, plan: Plan, inputs: Inputs, fleet: Fleet, tracker: Tracker, state: State, stop: StopRequest
    ) -> None:
        self._plan, self._fleet, self._state, self._stop = plan, fleet, state, stop
        self._order, self._total_steps = inputs.data.train.order, plan.total_steps(len(inputs.data.train))
        self._feed = Feed(plan, inputs, fleet, state, self._total_steps)
        self._journal = Journal(plan, self._order, fleet, tracker, state)
        self._validator = Validator(plan, inputs.data, fleet, self._feed, self._journal, state)
        self._saver = Saver(plan, fleet.learners, state, tracker)
        self._updating = False

    async def run(self, checkpoint: Path | None) -> None:
        await self._stop.unless_requested(self._feed.start(checkpoint))
        self._stop.training = True
        if self._plan.config.trainer.val_only:
            self._journal.log(await self._stop.unless_requested(self._validator.run()))
            return await self._feed.stop()
        try:
            await self._validate(last=self._done)
            self._feed.release()
            while not self._done and await self._step():
                if self._saver.is_due() and not self._done:
                    self._journal.doing("saving")
                    self._journal.log(await self._saver.save())
            await self._validate(last=True)
        except RunError as error:
            if not isinstance(error, WorkerLost) and not self._updating:  # half-updated weights are never saved
                await self._finish(export=not isinstance(error, Interrupted))
            raise
        await self._finish(export=True)

    async def _step(self) -> bool:
        """Train on one batch. Return False if the last epoch ends before there is one."""
        state, fleet, journal, metrics = self._state, self._fleet, self._journal, dict[str, float]()
        journal.begin_step()
        with span("step", metrics):
            with span("gen", metrics):
                batch = await self._stop.unless_requested(self._feed.next())
            if batch is None:
                logger.info("The last epoch ended in mid-batch, with %s.", self._feed.buffer.batch.describe())
                return False
            journal.doing("updating")
            await self._feed.make_room_for_update()
            self._updating = True
            update = await fleet.learners.update(state.step + 1, batch.tags, state.kl_coefficient)
            state.cursor = self._order.advance(state.cursor, batch.counts["prompts_examined"])
            state.step, state.kl_coefficient = state.step + 1, update.kl_coefficient
            journal.doing("publishing weights")
            with span("update_weights", metrics):
                await self._feed.publish()
            await journal.dump("rollouts", batch.dumped)
            await fleet.store.clear(batch.keys)
            metrics["queue/live_keys"] = await fleet.store.live_keys()
        metrics |= update.metrics | journal.step_metrics(batch, metrics)
        journal.log(metrics, batch.digests | {"weights": update.fingerprint})
        self._updating = False
        await self._validate(last=self._done)
        self._feed.release()
        await journal.profile_if_asked()
        return True

    async def _validate(self, last: bool) -> None:
        if self._validator.is_due(last):
            metrics = await self._stop.unless_requested(self._validator.run())
            self._journal.log(metrics)
            self._saver.note_validation(metrics)

    async def _finish(self, export: bool) -> None:
        self._journal.doing("saving")
        await self._feed.stop()
        if self._state.step:
            await self._saver.save_last(export, self._stop)

    @property
    def _done(self) -> bool:
        return self._total_steps is not None and self._state.step >= self._total_steps

    def activity(self) -> str:
        """What the loop is waiting for."""
        detail = f" ({self._feed.buffer.describe()})" if self._journal.activity == "sampling" else ""
        return f"{self._journal.activity} after step {self._state.step}{detail}"
