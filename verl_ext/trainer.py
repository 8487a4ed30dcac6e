"""The one loop: collect, update, publish, validate, save. Synchronous training is its staleness 0."""

import logging
import time
from pathlib import Path

from verl_ext.buffer.batch import Batch
from verl_ext.checkpoint.manifest import State
from verl_ext.cluster.fleet import Fleet
from verl_ext.config.plan import Plan
from verl_ext.errors import Interrupted, RunError, WorkerLost
from verl_ext.records import Group
from verl_ext.stages.feed import Feed
from verl_ext.stages.inputs import Inputs
from verl_ext.stages.saver import Saver
from verl_ext.stages.stop import StopRequest
from verl_ext.stages.validation import answer_all, scored_answers
from verl_ext.timeline import span
from verl_ext.tracking.tracker import Tracker
from verl_ext.tracking.validation import validation_metrics

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, plan: Plan, inputs: Inputs, fleet: Fleet, tracker: Tracker, state: State, stop: StopRequest
    ) -> None:
        self._plan, self._settings, self._data = plan, plan.config.trainer, inputs.data
        self._fleet, self._tracker, self._state, self._stop = fleet, tracker, state, stop
        self._total_steps = plan.total_steps(len(inputs.data.train))
        self._feed = Feed(plan, inputs, fleet, state, self._total_steps)
        self._saver = Saver(plan, fleet.learners, state, tracker.warn)
        self._activity, self._updating = "publishing the first weights", False

    async def run(self, checkpoint: Path | None) -> None:
        state, settings = self._state, self._settings
        await self._feed.start(checkpoint)
        try:
            if settings.val_only or self._validation_is_due():
                self._tracker.log(state.step, await self._validate())
            if settings.val_only:
                return await self._feed.stop()
            self._feed.release()
            while (self._total_steps is None or state.step < self._total_steps) and await self._step():
                if self._saver.is_due() and state.step != self._total_steps:
                    self._doing("saving")
                    with span("save_checkpoint", timing := dict[str, float]()):
                        await self._saver.save()
                    self._tracker.log(state.step, timing)
            if self._data.validation and state.validated_step != state.step:
                self._tracker.log(state.step, await self._validate())
        except RunError as error:
            if not isinstance(error, WorkerLost) and not self._updating:  # half-updated weights are never saved
                await self._finish(export=not isinstance(error, Interrupted))
            raise
        await self._finish(export=True)

    async def _step(self) -> bool:
        """Train on one batch. Return False if the last epoch ends before there is one."""
        state, fleet, metrics = self._state, self._fleet, dict[str, float]()
        began, rollout_busy_s = time.time(), fleet.rollouts.busy_s
        with span("step", metrics):
            self._doing("sampling")
            with span("gen", metrics):
                batch = await self._stop.unless_requested(self._feed.next())
            if batch is None:
                logger.info(
                    "The last epoch ended, with %s. They are not trained on.", self._feed.buffer.batch.describe()
                )
                return False
            self._doing("updating")
            if self._plan.shares_gpus:
                await fleet.rollouts.use(None)
            self._updating = True
            update = await fleet.learners.update(state.step + 1, batch.tags, state.kl_coefficient)
            state.step, state.cursor, state.kl_coefficient = state.step + 1, batch.cursor, update.kl_coefficient
            self._doing("publishing weights")
            with span("update_weights", metrics):
                await self._feed.publish()
            state.versions = self._feed.earlier_versions
            await self._dump("rollouts", batch.dumped)
            await fleet.store.clear(batch.keys)
            metrics["queue/live_keys"] = await fleet.store.live_keys()
        metrics |= update.metrics | self._step_metrics(batch, metrics, fleet.rollouts.busy_s - rollout_busy_s)
        try:
            self._updating = False
            if self._validation_is_due():
                metrics |= await self._validate()
        finally:
            self._tracker.log(state.step, metrics, batch.digests | {"weights": update.fingerprint})
        self._feed.release()
        if state.step in (self._settings.profile_steps or ()):
            await fleet.write_timeline(self._plan.run_dir / "profile" / f"step_{state.step}.json", began)
        return True

    def activity(self) -> str:
        """What the loop is waiting for."""
        return f"sampling ({self._feed.buffer.describe()})" if self._activity == "sampling" else self._activity

    def _doing(self, activity: str) -> None:
        self._activity = activity
        self._tracker.status(activity)

    def _validation_is_due(self) -> bool:
        step, frequency = self._state.step, self._settings.test_freq
        due = (
            step == self._total_steps or (frequency > 0 and step % frequency == 0)
            if step
            else self._settings.val_before_train
        )
        return due and self._data.validation is not None and self._state.validated_step != step

    async def _validate(self) -> dict[str, float]:
        self._doing("validating")
        with span("testing", metrics := dict[str, float]()):
            groups = await self._stop.unless_requested(self._answer_validation())
            limit = self._settings.dump_prompts
            await self._dump("validation", groups if limit < 0 else groups[:limit])
            await self._fleet.store.clear([key for group in groups for key in group.keys])
            figures = validation_metrics(scored_answers(groups))
        if failures := [tag.error for group in groups for tag in group.tags if tag.error]:
            self._tracker.warn(
                "validation_failures",
                f"{len(failures)} validation answers could not be scored, and count as wrong:\n{failures[0]}",
            )
        self._saver.note_validation(figures)
        self._state.validated_step = self._state.step
        return metrics | figures

    async def _answer_validation(self) -> list[Group]:
        assert self._data.validation is not None
        async with self._feed.engines_at(self._state.step):
            return await answer_all(
                self._plan, self._data.validation, lambda prompt: self._fleet.rollouts.produce(prompt, validation=True)
            )

    async def _dump(self, folder: str, groups: list[Group]) -> None:
        if keys := [key for group in groups for key in group.keys]:
            try:
                await self._fleet.learners.write_dump(
                    self._plan.run_dir / folder / f"{self._state.step}.jsonl", keys, folder == "rollouts"
                )
            except OSError as error:
                self._tracker.warn("dump_failed", f"Answers could not be written to {folder}/: {error}")

    def _step_metrics(self, batch: Batch, timings: dict[str, float], rollout_busy_s: float) -> dict[str, float]:
        state, seconds = self._state, timings["timing_s/step"]
        if batch.first_failure:
            self._tracker.warn(
                "reward_failure",
                f"Scoring failed; such an answer gets its worst sibling's score. {batch.first_failure}",
            )
        if batch.first_timeout is not None and not state.inexact:
            state.inexact = f"scoring timed out twice at draw {batch.first_timeout}"
            self._tracker.warn("inexact", f"From here on the run may not repeat bit for bit: {state.inexact}.")
        metrics = batch.metrics(state.step)
        return metrics | {
            "training/global_step": state.step,
            "training/epoch": (state.cursor - 1) // len(self._data.train),
            "training/inexact": int(bool(state.inexact)),
            "perf/time_per_step": seconds,
            "perf/throughput": metrics["perf/total_num_tokens"] / seconds / self._plan.num_learners,
            "perf/learner_idle_share": timings["timing_s/gen"] / seconds,
            "perf/rollout_idle_share": max(1 - rollout_busy_s / seconds, 0),
        }

    async def _finish(self, export: bool) -> None:
        self._doing("saving")
        await self._feed.stop()
        if self._state.step:
            await self._saver.save_last(export)
            logger.info("Step %d is saved in %s", self._state.step, self._saver.folder)
