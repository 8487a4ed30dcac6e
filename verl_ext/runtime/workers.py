"""All of a run's workers: starting them together, watching them, and shutting them down."""

import asyncio
import json
from contextlib import suppress

from verl_ext.config.settings import LearnerSettings, RolloutSettings, TrainerSettings, WeightSettings
from verl_ext.core.episode import EpisodeStore
from verl_ext.core.errors import WorkerLost
from verl_ext.runtime.base import Active, Runtime, Watched, Worker
from verl_ext.runtime.learners import Learners
from verl_ext.runtime.replicas import Replicas
from verl_ext.runtime.watch import until_lost
from verl_ext.system.concurrency import together
from verl_ext.system.timeline import keep_spans, trace_events
from verl_ext.weights.channel import BroadcastChannel, WeightChannel


class Workers:
    """The driver's handle on the learners, the rollout workers, the episode store and the weight channel.

    `start` creates the processes, and `load` gives them a run's models. It can be called again for another run.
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
        recovery: TrainerSettings,
        total_steps: int | None,
        profiles: bool,
    ) -> list[str]:
        """Load the models, and return notes for the user."""
        keep_spans(profiles)
        self._stall_timeout_s, self.weights = recovery.stall_timeout_s, WeightChannel(self.learners.ranks)
        if weights.transfer == "broadcast":
            self.weights = BroadcastChannel(
                self.learners.ranks, self._runtime.host, self.learners.collective_lock, recovery.stall_timeout_s
            )
        notes: list[str] = []

        async def load_engines() -> None:
            notes.extend(await self.replicas.load(rollout, recovery, self.weights, profiles))

        async def load_learners() -> None:
            notes.extend(await self.learners.load(learner, weights, total_steps, profiles))

        async def load_reward_models() -> None:
            if settings := rollout.reward.model:
                await together(worker.call.load(settings) for worker in self._runtime.reward_models)

        if recovery.shares_gpus:  # vLLM sizes its cache by the free memory, so it must load before the learners.
            await together([self._connect(), load_engines(), load_reward_models()])
            await self.replicas.use(None)
            await load_learners()
        else:
            await together([self._connect(), load_engines(), load_reward_models(), load_learners()])
        return sorted(notes)

    async def conditions(self) -> tuple[list[dict[str, str]], list[int], str | None]:
        """Return each worker's machine, each learner's thread count, and why an engine is not
        batch-invariant, if so.
        """
        learners = await together(rank.conditions() for rank in self.learners.ranks)
        engines = await together(worker.call.conditions() for worker in self.replicas.workers)
        problem = next((problem for _, problem in engines if problem), None)
        return [machine for machine, _ in [*learners, *engines]], [threads for _, threads in learners], problem

    async def watch(self) -> None:
        """Raise when a worker that holds state is lost."""

        async def raise_when_lost(worker: Worker[Watched]) -> None:
            raise await until_lost(worker, self._stall_timeout_s)

        await together(map(raise_when_lost, self._stateful))

    @property
    def computing(self) -> list[Active]:
        """The workers whose activity shows that start-up is making progress."""
        workers: list[Worker[Active]] = [*self._runtime.learners, *self._runtime.reward_models]
        workers += self._replicas.workers if self._replicas else []
        return [worker.call for worker in workers]

    async def first_loss(self) -> WorkerLost | None:
        """Return the loss of a stateful worker, if one is dead. That is the likely cause of an error in another."""
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(together(worker.call.progress() for worker in self._stateful), 10)
        except WorkerLost as loss:
            return loss
        return None

    async def timeline(self, since: float) -> str:
        """Return all processes' spans since a point in time, as JSON in Chrome's trace format."""
        calls = [worker.call.timeline(worker.name, since) for worker in self.replicas.workers]
        calls += [worker.call.timeline(worker.name, since) for worker in self._runtime.learners]
        by_process = {part[0]["pid"]: part for part in [*await together(calls), trace_events("Driver", since)]}
        return json.dumps({"traceEvents": [event for part in by_process.values() for event in part]})

    async def close(self) -> None:
        """Cancel every other task, since it may wait for a worker, and then end the workers."""
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.1)
        workers = self._replicas.workers if self._replicas else []
        with suppress(TimeoutError, WorkerLost):  # Give engines and scoring processes a moment to shut down cleanly.
            await asyncio.wait_for(together(worker.call.close() for worker in workers), 5)
        for worker in workers:
            worker.kill()
        await self._runtime.close(self._store)

    @property
    def _stateful(self) -> list[Worker[Watched]]:
        return [*self._runtime.learners, *self._runtime.services]

    async def _connect(self) -> None:
        if not self._store:
            open_store = await self._runtime.store_opener()
            self._store = await asyncio.to_thread(open_store)
            ranks = (rank.connect(open_store) for rank in self.learners.ranks)
            await together([self.replicas.connect(open_store, self._store), *ranks])
