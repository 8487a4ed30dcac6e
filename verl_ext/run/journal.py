"""What a step leaves in the run folder: its metrics, dumps and timeline."""

import time

from verl_ext.buffer.batch import Batch
from verl_ext.checkpoint.manifest import State
from verl_ext.config.plan import Plan
from verl_ext.core.records import Group
from verl_ext.data.order import Order
from verl_ext.runtime.workers import Fleet
from verl_ext.tracking.tracker import Tracker


class Journal:
    def __init__(self, plan: Plan, order: Order, fleet: Fleet, tracker: Tracker, state: State) -> None:
        self._plan, self._order, self._fleet, self._tracker, self._state = plan, order, fleet, tracker, state
        self.activity = "publishing the first weights"
        self.warn = tracker.warn

    def doing(self, activity: str) -> None:
        self.activity = activity
        self._tracker.status(activity)

    def begin_step(self) -> None:
        self._began, self._rollout_busy_s = time.time(), self._fleet.rollouts.busy_s
        self.doing("sampling")

    def log(self, metrics: dict[str, float], digests: dict[str, str] | None = None) -> None:
        self._tracker.log(self._state.step, metrics, digests)

    async def dump(self, folder: str, groups: list[Group]) -> None:
        path = self._plan.run_dir / folder / f"{self._state.step}.jsonl"
        if keys := [key for group in groups for key in group.keys]:
            self._tracker.write_file(path, await self._fleet.learners.dump_text(keys, training=folder == "rollouts"))

    def step_metrics(self, batch: Batch, timings: dict[str, float]) -> dict[str, float]:
        """Also warn of what went wrong in scoring."""
        state, seconds = self._state, timings["timing_s/step"]
        if failure := batch.first_failure:
            self.warn(
                "reward_failure",
                "Scoring failed; such an answer gets its worst sibling's score, and reward/failures counts them. Make "
                f"the function return a score for any text, an empty or cut-off answer included. {failure}",
            )
        if batch.first_timeout is not None and not state.inexact:
            state.inexact = f"scoring timed out twice at draw {batch.first_timeout}"
            self.warn("inexact", f"From here on the run may not repeat bit for bit: {state.inexact}.")
        metrics = batch.metrics(state.step)
        return metrics | {
            "training/global_step": state.step,
            "training/epoch": self._order.position(state.cursor - 1).epoch,
            "training/inexact": int(bool(state.inexact)),
            "perf/time_per_step": seconds,
            "perf/throughput": metrics["perf/total_num_tokens"] / seconds / self._plan.num_learners,
            "perf/learner_idle_share": timings["timing_s/gen"] / seconds,
            "perf/rollout_idle_share": max(1 - (self._fleet.rollouts.busy_s - self._rollout_busy_s) / seconds, 0),
        }

    async def profile_if_asked(self) -> None:
        step = self._state.step
        if step in (self._plan.config.trainer.profile_steps or ()):
            path = self._plan.run_dir / "profile" / f"step_{step}.json"
            self._tracker.write_file(path, await self._fleet.timeline(self._began))
