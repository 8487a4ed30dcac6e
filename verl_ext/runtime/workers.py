"""All of a run's workers: starting them together, watching them, and shutting them down."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from verl_ext.config.settings import LearnerSettings, RolloutSettings, TrainerSettings, WeightSettings
from verl_ext.core.episode import EpisodeStore
from verl_ext.core.errors import WorkerLost
from verl_ext.runtime.base import ReportsActivity, ReportsProgress, Runtime, Worker
from verl_ext.runtime.learners import Learners
from verl_ext.runtime.replicas import Replicas
from verl_ext.runtime.watch import until_lost
from verl_ext.system.concurrency import together
from verl_ext.system.timeline import set_span_recording, trace_events
from verl_ext.weights.channel import BroadcastChannel, WeightChannel

if TYPE_CHECKING:
    from verl_ext.rollout.worker import RolloutWorker

_POLL_TIMEOUT_S = 10
_CLOSE_TIMEOUT_S = 5


class WorkerConditions(NamedTuple):
    """The facts about the workers that affect rounding, and so decide whether a run repeats bit for bit."""

    machines: list[dict[str, str]]
    """The hardware and library versions of each learner, and then of each rollout worker."""
    learner_threads: list[int]
    invariance_problem: str | None
    """Why an engine is not batch-invariant, or None if all are."""


class Workers:
    """The driver's handle on the learners, the rollout workers, the episode store and the weight channel.

    `start` creates the processes, and `load` gives them a run's models. After a `load` that succeeded, another may
    follow for another run. After one that failed, only `close` may be called.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._replicas: Replicas | None = None
        self._store: EpisodeStore | None = None

    @property
    def replicas(self) -> Replicas:
        assert self._replicas, "The workers have not been started."
        return self._replicas

    @property
    def store(self) -> EpisodeStore:
        assert self._store, "The workers have not been loaded."
        return self._store

    async def start(self) -> None:
        await self._runtime.start()
        self._replicas = Replicas(self._runtime)
        self.learners = Learners([worker.call for worker in self._runtime.learners], self._runtime.host)

    async def load(
        self,
        learner: LearnerSettings,
        rollout: RolloutSettings,
        weights: WeightSettings,
        trainer: TrainerSettings,
        total_steps: int | None,
        profiling: bool,
    ) -> list[str]:
        """Load the models, and return notes for the user. With `profiling`, all processes record for `timeline`."""
        set_span_recording(wanted=profiling)  # the driver's own timing spans; each worker does the same as it loads
        self._stall_timeout_s = trainer.stall_timeout_s
        self.weights = WeightChannel(self.learners.ranks)
        if weights.transfer == "broadcast":
            self.weights = BroadcastChannel(
                self.learners.ranks, self._runtime.host, self.learners.collective_lock, trainer.stall_timeout_s
            )
        notes: list[str] = []

        async def load_engines() -> None:
            notes.extend(await self.replicas.load(rollout, trainer, self.weights, profiling))

        async def load_learners() -> None:
            notes.extend(await self.learners.load(learner, weights, total_steps, profiling))

        async def load_reward_models() -> None:
            if settings := rollout.reward.model:
                await together(worker.call.load(settings) for worker in self._runtime.reward_models)

        if trainer.shares_gpus:  # vLLM sizes its cache by the free memory, so it must load before the learners.
            await together([self._connect(), load_engines(), load_reward_models()])
            await self.replicas.pause()
            await load_learners()
        else:
            await together([self._connect(), load_engines(), load_reward_models(), load_learners()])
        return sorted(notes)

    async def load_engines(self, rollout: RolloutSettings, trainer: TrainerSettings) -> list[str]:
        """Load only the rollout workers, with the weights in the model's files. Return notes for the user."""
        self._stall_timeout_s = trainer.stall_timeout_s
        from_files = replace(rollout, engine=rollout.engine.replace(awaits_weights=False))
        await self._connect()
        return await self.replicas.load(from_files, trainer, WeightChannel(ranks=[]), profiling=False)

    async def conditions(self) -> WorkerConditions:
        learners = await together(rank.conditions() for rank in self.learners.ranks)
        engines = await together(worker.call.conditions() for worker in self.replicas.workers)
        return WorkerConditions(
            machines=[machine for machine, _ in [*learners, *engines]],
            learner_threads=[threads for _, threads in learners],
            invariance_problem=next((problem for _, problem in engines if problem), None),
        )

    async def watch(self) -> None:
        """Wait until a learner or a service dies or stalls, and raise `WorkerLost`. `Replicas` watches the rest."""

        async def raise_when_lost(worker: Worker[ReportsProgress]) -> None:
            raise await until_lost(worker, self._stall_timeout_s)

        await together(map(raise_when_lost, self._stateful))

    @property
    def activity_sources(self) -> list[ReportsActivity]:
        """The workers whose activity shows that start-up is making progress."""
        workers: list[Worker[ReportsActivity]] = [*self._runtime.learners, *self._runtime.reward_models]
        workers += self._rollout_workers
        return [worker.call for worker in workers]

    async def find_dead_worker(self) -> WorkerLost | None:
        """Poll the learners and the services once. Return the error of one that is dead, or None."""
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(together(worker.call.progress() for worker in self._stateful), _POLL_TIMEOUT_S)
        except WorkerLost as error:
            return error
        return None

    async def timeline(self, since: float) -> str:
        """Return all processes' timing spans since the Unix time `since`, as JSON in Chrome's trace format."""
        calls = [worker.call.timeline(worker.name, since) for worker in self.replicas.workers]
        calls += [worker.call.timeline(worker.name, since) for worker in self._runtime.learners]
        traces = [*await together(calls), trace_events("Driver", since)]
        # Under the local runtime, the workers and the driver are one process, and each reports all its spans. So keep
        # one trace for each pid: the last, which is the driver's.
        by_pid = {trace[0]["pid"]: trace for trace in traces}
        return json.dumps({"traceEvents": [event for trace in by_pid.values() for event in trace]})

    async def close(self) -> None:
        """Cancel every other task of the event loop, since any may be waiting for a worker. Then end the workers.

        The loop must belong to this run alone, as the one that `run_until_stopped` creates does.
        """
        # Cancel again and again, because a cancelled task's clean-up may itself wait for a dead worker.
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.1)
        workers = self._rollout_workers
        with suppress(TimeoutError, WorkerLost):  # Give engines and scoring processes a moment to shut down cleanly.
            await asyncio.wait_for(together(worker.call.close() for worker in workers), _CLOSE_TIMEOUT_S)
        for worker in workers:
            worker.kill()
        await self._runtime.close(self._store)

    @property
    def _rollout_workers(self) -> "list[Worker[RolloutWorker]]":
        """The rollout workers, of which there are none until `start` has finished."""
        return self._replicas.workers if self._replicas else []

    @property
    def _stateful(self) -> list[Worker[ReportsProgress]]:
        """The workers that cannot be replaced one by one. If one is lost, all restart from a checkpoint."""
        return [*self._runtime.learners, *self._runtime.services]

    async def _connect(self) -> None:
        """Connect the driver and the workers to the episode store, unless an earlier `load` did."""
        if not self._store:
            open_store = await self._runtime.store_opener()
            self._store = await asyncio.to_thread(open_store)  # kept at once, for `close` to find if a worker fails
            connecting = (rank.connect(open_store) for rank in self.learners.ranks)
            await together([self.replicas.connect(open_store, self._store), *connecting])
