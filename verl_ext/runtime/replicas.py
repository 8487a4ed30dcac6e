"""The rollout workers, as the driver sees them."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from verl_ext.config.settings import RolloutSettings, TrainerSettings
from verl_ext.core.cache_usage import CacheUsage
from verl_ext.core.episode import EpisodeStore
from verl_ext.core.errors import RunError, WorkerLost
from verl_ext.core.summaries import Aborted, Attempt, Group
from verl_ext.core.task import Task
from verl_ext.runtime.base import Runtime, Worker
from verl_ext.runtime.watch import until_lost, while_active
from verl_ext.system.concurrency import together
from verl_ext.weights.channel import WeightChannel

if TYPE_CHECKING:
    from verl_ext.rollout.worker import RolloutWorker

logger = logging.getLogger(__name__)
_NO_VERSION = -1


@dataclass
class _Replica:
    """One slot for a rollout worker, which outlives the worker if that is replaced."""

    index: int
    worker: "Worker[RolloutWorker]"
    version: int | None = 0
    """The version of its weights, or None while it is paused."""
    groups: int = 0
    """The number of groups that it is generating."""
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while its weights are loaded or its worker is replaced."""


class Replicas:
    """Sends each task to the least busy rollout worker, keeps all on one weight version, and replaces lost ones.

    Rollout workers hold no state that a result depends on. So a lost one is replaced in mid-step, and its tasks are
    simply run again.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._tickets = runtime, itertools.count()
        self._replicas = [
            _Replica(index, runtime.start_rollout_worker(index)) for index in range(runtime.replica_count)
        ]
        self._busy_s = self._busy_since = self._sync_s = 0.0

    @property
    def workers(self) -> "list[Worker[RolloutWorker]]":
        return [replica.worker for replica in self._replicas]

    @property
    def busy_s(self) -> float:
        """The seconds so far during which at least one group was being generated."""
        is_busy = any(replica.groups for replica in self._replicas)
        return self._busy_s + (time.monotonic() - self._busy_since if is_busy else 0)

    async def connect(self, open_store: Callable[[], EpisodeStore], store: EpisodeStore) -> None:
        self._open_store, self._store = open_store, store
        await together(worker.call.connect(open_store) for worker in self.workers)

    async def load(
        self, settings: RolloutSettings, recovery: TrainerSettings, weights: WeightChannel, profiles: bool
    ) -> list[str]:
        """Load the engines. Return notes for the user."""
        self._settings, self._recovery, self._weights, self._profiles = settings, recovery, weights, profiles
        self._first_version = _NO_VERSION if settings.engine.awaits_weights else 0
        self._wanted: int | None = self._first_version
        self._replaced, self.waste = 0, Counter[str]()
        for replica in self._replicas:
            replica.version = self._first_version
        return (await together(map(self._load, self._replicas)))[0]

    async def use(self, version: int | None) -> None:
        """Load a published version on every worker, or pause them all (None)."""
        self._wanted = version
        await together(self._synchronise(replica) for replica in self._replicas)

    def note_step(self) -> None:
        """Reset the count of replacements, because a step has been trained in spite of them."""
        self._replaced = 0

    async def wait_for_loads(self) -> None:
        """Wait for the weight loads that are under way."""
        await self.use(self._wanted)

    async def play(self, task: Task, validation: bool = False, transcribe: bool = False) -> Group:
        """Generate and score a task's group, retrying if its worker is lost. If cancelled,
        leave no key in the store.
        """
        replica = min(self._replicas, key=lambda replica: replica.groups)
        self._count(replica, +1)
        try:
            while True:
                attempt = Attempt(ticket=next(self._tickets), validation=validation, transcribe=transcribe)
                keys = [] if validation else attempt.keys(self._settings.training.size)
                async with replica.changing:  # wait for a replacement or a load to end
                    worker = replica.worker
                try:
                    return await self._play_on(worker, task, attempt, keys)
                except WorkerLost as loss:
                    self.waste["draws_redone"] += 1
                    await asyncio.shield(self._recover(replica, worker, loss, keys))
        finally:
            self._count(replica, -1)

    async def take_metrics(self) -> dict[str, float]:
        """Return the engines' metrics since the last call. A worker that is being replaced is left out."""
        calls = [
            asyncio.wait_for(replica.worker.call.usage(), 10)
            for replica in self._replicas
            if not replica.changing.locked()
        ]
        usages = [
            usage for usage in await asyncio.gather(*calls, return_exceptions=True) if isinstance(usage, CacheUsage)
        ]
        seconds, self._sync_s = self._sync_s, 0.0
        return {
            "perf/kv_cache_peak_share": max((usage.peak_share for usage in usages), default=0),
            "perf/preemptions": sum(usage.preemptions for usage in usages),
            "perf/weight_sync_s": seconds,
        }

    async def watch(self) -> None:
        """Replace workers that die or stall, even while no task is running on them. This ends only by raising."""
        await together(self._watch(replica) for replica in self._replicas)

    async def _load(self, replica: _Replica) -> list[str]:
        pool = [worker.call for worker in self._runtime.reward_models]
        return await replica.worker.call.load(self._settings, self._profiles, pool)

    def _count(self, replica: _Replica, change: int) -> None:
        self._busy_s, self._busy_since = self.busy_s, time.monotonic()
        replica.groups += change

    async def _play_on(self, worker: "Worker[RolloutWorker]", task: Task, attempt: Attempt, keys: list[str]) -> Group:
        """Run one attempt on one worker. If cancelled, abort it there and wait for its end before clearing its keys."""
        call = asyncio.create_task(worker.call.play(task, attempt))
        try:
            if isinstance(group := await asyncio.shield(call), Group):
                return group
            raise WorkerLost(f"{worker.name} was closed.")
        except asyncio.CancelledError:
            while not call.done():
                aborting = asyncio.create_task(worker.call.abort(attempt.ticket))
                await asyncio.wait([call], timeout=1)
                aborting.cancel()
            result = None if call.cancelled() or call.exception() else call.result()
            self.waste["tokens_wasted"] += result.tokens if result else 0
            if not isinstance(result, Aborted):
                await self._store.clear(keys)
            raise

    async def _watch(self, replica: _Replica) -> None:
        while True:
            async with replica.changing:
                worker = replica.worker
            loss = await until_lost(worker, self._recovery.stall_timeout_s)
            worker.kill()  # this makes the calls that wait for a stalled worker fail
            await self._recover(replica, worker, loss, [])

    async def _recover(self, replica: _Replica, lost: Worker[object], loss: WorkerLost, keys: list[str]) -> None:
        await self._synchronise(replica, lost, loss)
        await self._store.clear(keys)

    async def _synchronise(
        self, replica: _Replica, lost: Worker[object] | None = None, loss: WorkerLost | None = None
    ) -> None:
        """Bring a replica to the wanted version. If its worker is still the `lost` one, replace that first."""
        async with replica.changing:
            loss = loss if lost is replica.worker else None
            while loss or replica.version != self._wanted:
                try:
                    if loss:
                        await self._replace(replica, loss)
                    loss, wanted = None, self._wanted
                    if wanted is None:
                        await replica.worker.call.pause()
                    elif wanted != replica.version:
                        began = time.monotonic()
                        await self._weights.deliver(wanted, replica.worker.call)
                        self._sync_s = max(self._sync_s, time.monotonic() - began)
                    replica.version = wanted
                except WorkerLost as again:
                    if loss:  # the replacement failed too, so its node or the store is gone
                        raise
                    loss = again

    async def _replace(self, replica: _Replica, loss: WorkerLost) -> None:
        limits = self._recovery
        self._replaced += 1
        if self._replaced > limits.max_restarts * len(self._replicas):
            raise RunError(
                f"{loss}\nRollout workers were lost {self._replaced} times in one step (trainer.max_restarts)."
            )
        # A new vLLM cannot measure its free memory beside a running learner, so all workers must restart.
        if limits.shares_gpus:
            raise WorkerLost(str(loss))
        logger.warning("%s It is replaced, and its draws are done again with the same seeds.", loss)
        replica.worker.kill()
        replica.worker, replica.version = self._runtime.start_rollout_worker(replica.index), self._first_version
        try:
            call = replica.worker.call
            starting = together([self._load(replica), call.connect(self._open_store)])
            await while_active(starting, [call], limits.start_timeout_s)
        except TimeoutError:
            raise WorkerLost(f"{replica.worker.name} did not start again in time (trainer.stall_timeout_s).") from None
