"""The rollout workers, as the driver sees them.

Each replica has a lock, which is held while its weights are loaded or its worker is replaced. `switch_to` and `pause`
take every replica's lock. `play` waits for one replica's lock, but does not hold it while the group is generated.
Whoever notices a lost worker first, `play` or `watch`, replaces it; the others wait at the lock and find the new one.
"""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
"""The version of an engine that has loaded, but must still be sent version 0."""


@dataclass
class _Replica:
    """One slot for a rollout worker, which outlives the worker if that is replaced."""

    index: int
    worker: "Worker[RolloutWorker]"
    version: int | None = 0
    """The version of its weights, or None while it is paused."""
    running_groups: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while its weights are loaded or its worker is replaced."""


class Replicas:
    """Sends each task to the least busy rollout worker, keeps all on one weight version, and replaces lost ones.

    Rollout workers hold no state that a result depends on. So a lost one is replaced in mid-step, and its tasks are
    simply run again.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._tickets = itertools.count()  # a number for each attempt at a group, by which it can be aborted
        self._replicas = [
            _Replica(index, runtime.start_rollout_worker(index)) for index in range(runtime.replica_count)
        ]
        self.open_tokens = [0] * runtime.replica_count
        """For each replica, about how many tokens of its cache the open draws of partial rollouts will need."""
        self._waiting_calls = 0
        self._busy_s = self._busy_since = 0.0
        self._longest_sync_s = 0.0

    @property
    def workers(self) -> "list[Worker[RolloutWorker]]":
        return [replica.worker for replica in self._replicas]

    @property
    def busy_s(self) -> float:
        """The seconds so far during which at least one group was being generated."""
        return self._busy_s + (time.monotonic() - self._busy_since if self._waiting_calls else 0)

    async def connect(self, open_store: Callable[[], EpisodeStore], store: EpisodeStore) -> None:
        self._open_store, self._store = open_store, store
        await together(worker.call.connect(open_store) for worker in self.workers)

    async def load(
        self, settings: RolloutSettings, trainer: TrainerSettings, weights: WeightChannel, profiling: bool
    ) -> list[str]:
        """Load the engines. Return notes for the user."""
        self.settings = settings
        self._trainer = trainer
        self._weights = weights
        self._profiling = profiling
        self._first_version = _NO_VERSION if settings.engine.awaits_weights else 0
        self._wanted_version: int | None = self._first_version
        self._replacements = 0
        self.waste = Counter[str]()
        """The counts `tokens_wasted` by cancelled draws, and `draws_redone` after a worker was lost."""
        for replica in self._replicas:
            replica.version = self._first_version
        notes_by_replica = await together(map(self._load, self._replicas))
        return notes_by_replica[0]

    async def switch_to(self, version: int) -> None:
        """Load a published version on every worker. This also ends a pause."""
        self._wanted_version = version
        await self.wait_for_loads()

    async def pause(self) -> None:
        """Pause the engines until the next `switch_to`. With `free_cache_engine`, they also sleep to free memory."""
        self._wanted_version = None
        await self.wait_for_loads()

    def note_step(self) -> None:
        """Reset the count of replacements, because a step has been trained in spite of them."""
        self._replacements = 0

    async def wait_for_loads(self) -> None:
        """Wait until every worker has the version, or is in the pause, that was last asked for."""
        await together(self._synchronise(replica) for replica in self._replicas)

    async def play(self, task: Task, validation: bool = False, transcribe: bool = False) -> Group:
        """Generate and score a task's group, retrying if the worker is lost.

        With `transcribe`, the group comes with its episodes' text. If cancelled, this leaves no key in the store.
        """
        replica = min(self._replicas, key=lambda replica: replica.running_groups)
        replica.running_groups += 1
        index = replica.index
        try:
            with self.generating():
                while True:
                    attempt = self.new_attempt(validation=validation, transcribe=transcribe)
                    worker = await self.worker_of(index)
                    try:
                        return await self._play_on(worker, task, attempt)
                    except WorkerLost as error:
                        self.waste["draws_redone"] += 1
                        # Shielded, so that cancelling this draw cannot leave the worker half replaced.
                        await asyncio.shield(self._recover(index, worker, error, attempt))
        finally:
            replica.running_groups -= 1

    async def worker_of(self, index: int) -> "Worker[RolloutWorker]":
        """Return a replica's worker, after any replacement or load that is under way."""
        async with self._replicas[index].lock:
            return self._replicas[index].worker

    async def replace(self, index: int, lost: Worker[object], error: WorkerLost) -> None:
        """Replace a lost worker, unless that has been done."""
        await self._synchronise(self._replicas[index], lost, error)

    def new_attempt(self, validation: bool = False, transcribe: bool = False) -> Attempt:
        return Attempt(ticket=next(self._tickets), validation=validation, transcribe=transcribe)

    def keys_of(self, attempt: Attempt) -> list[str]:
        """Return the keys under which an attempt may store its episodes."""
        return [] if attempt.validation else [*attempt.keys(self.settings.training.size), attempt.images_key]

    async def clear(self, keys: list[str]) -> None:
        await self._store.clear(keys)

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Count the time of this block in `busy_s`."""
        self._add_waiting(+1)
        try:
            yield
        finally:
            self._add_waiting(-1)

    async def take_metrics(self) -> dict[str, float]:
        """Return the engines' metrics since the last call. Replicas whose lock is held are left out."""
        calls = [
            asyncio.wait_for(replica.worker.call.usage(), timeout=10)
            for replica in self._replicas
            if not replica.lock.locked()
        ]
        replies = await asyncio.gather(*calls, return_exceptions=True)
        usages = [reply for reply in replies if isinstance(reply, CacheUsage)]
        sync_s = self._longest_sync_s
        self._longest_sync_s = 0.0
        return {
            "perf/kv_cache_peak_share": max((usage.peak_share for usage in usages), default=0),
            "perf/preemptions": sum(usage.preemptions for usage in usages),
            "perf/weight_sync_s": sync_s,
        }

    async def watch(self) -> None:
        """Replace workers that die or stall, even while no task is running on them. This ends only by raising."""
        await together(self._watch(replica) for replica in self._replicas)

    async def _load(self, replica: _Replica) -> list[str]:
        reward_models = [worker.call for worker in self._runtime.reward_models]
        return await replica.worker.call.load(self.settings, self._profiling, reward_models)

    def _add_waiting(self, change: int) -> None:
        """Change the count of calls that wait for a group, after adding up the busy time under the old count."""
        self._busy_s = self.busy_s
        self._busy_since = time.monotonic()
        self._waiting_calls += change

    async def _play_on(self, worker: "Worker[RolloutWorker]", task: Task, attempt: Attempt) -> Group:
        """Run one attempt on one worker. If cancelled, abort it there and wait for its end before clearing its keys."""
        call = asyncio.create_task(worker.call.play(task, attempt))
        try:
            if isinstance(group := await asyncio.shield(call), Group):
                return group
            raise WorkerLost(f"{worker.name} was closed.")
        except asyncio.CancelledError:
            while not call.done():  # repeat the abort, since it may reach the worker before the call does
                aborting = asyncio.create_task(worker.call.abort(attempt.ticket))
                await asyncio.wait([call], timeout=1)
                aborting.cancel()
            result = None if call.cancelled() or call.exception() else call.result()
            self.waste["tokens_wasted"] += result.tokens if result else 0
            if not isinstance(result, Aborted):  # an aborted attempt has stored nothing
                await self.clear(self.keys_of(attempt))
            raise

    async def _watch(self, replica: _Replica) -> None:
        while True:
            worker = await self.worker_of(replica.index)
            error = await until_lost(worker, self._trainer.stall_timeout_s)
            worker.kill()  # this makes the calls that wait for a stalled worker fail
            await self.replace(replica.index, worker, error)

    async def _recover(self, index: int, lost: Worker[object], error: WorkerLost, attempt: Attempt) -> None:
        """Replace a lost worker, and clear the keys that it may have written."""
        await self.replace(index, lost, error)
        await self.clear(self.keys_of(attempt))

    async def _synchronise(
        self, replica: _Replica, lost: Worker[object] | None = None, error: WorkerLost | None = None
    ) -> None:
        """Bring a replica to the wanted version. If its worker is still the one `lost` with `error`, replace it."""
        async with replica.lock:
            reason_to_replace = error if lost is replica.worker else None
            # This is a loop, because the worker may be lost, or another version wanted, during each await.
            while reason_to_replace or replica.version != self._wanted_version:
                try:
                    if reason_to_replace:
                        await self._replace(replica, reason_to_replace)
                    reason_to_replace = None
                    wanted = self._wanted_version
                    if wanted is None:
                        await replica.worker.call.pause()
                    elif wanted != replica.version:
                        began = time.monotonic()
                        await self._weights.deliver(wanted, replica.worker.call)
                        self._longest_sync_s = max(self._longest_sync_s, time.monotonic() - began)
                    replica.version = wanted
                except WorkerLost as new_error:
                    if reason_to_replace:  # the replacement failed too, so its node or the store is gone
                        raise
                    reason_to_replace = new_error

    async def _replace(self, replica: _Replica, reason: WorkerLost) -> None:
        """Start and load a new worker for the replica. The caller holds its lock."""
        trainer = self._trainer
        self._replacements += 1
        if self._replacements > trainer.max_restarts * len(self._replicas):
            raise RunError(
                f"{reason}\nRollout workers were lost {self._replacements} times in one step (trainer.max_restarts)."
            )
        # A new vLLM cannot measure its free memory beside a running learner, so all workers must restart.
        if trainer.shares_gpus:
            raise WorkerLost(str(reason))
        logger.warning("%s It is replaced, and its draws are done again with the same seeds.", reason)
        replica.worker.kill()
        replica.worker = self._runtime.start_rollout_worker(replica.index)
        replica.version = self._first_version
        try:
            call = replica.worker.call
            starting = together([self._load(replica), call.connect(self._open_store)])
            await while_active(starting, [call], trainer.start_timeout_s)
        except TimeoutError:
            raise WorkerLost(f"{replica.worker.name} did not start again in time (trainer.stall_timeout_s).") from None
