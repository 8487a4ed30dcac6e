"""One learner and one engine in this process, for notebooks, debuggers and tests."""

import asyncio
import gc
from collections.abc import Callable
from contextlib import suppress

from verl_ext.core.columns import Columns
from verl_ext.core.episode import EpisodeStore
from verl_ext.learner.worker import LearnerWorker
from verl_ext.rewards.model_worker import RewardModelWorker
from verl_ext.rollout.worker import RolloutWorker
from verl_ext.runtime.base import ReportsProgress, Worker
from verl_ext.system.machine import local_threads
from verl_ext.weights.shards import CopiedShards


class MemoryStore:
    """The `EpisodeStore` of the local runtime: a dict."""

    def __init__(self) -> None:
        self._episodes: dict[str, Columns] = {}

    async def put(self, episodes: dict[str, Columns]) -> None:
        for key, columns in episodes.items():
            self._episodes[key] = self._episodes.get(key, {}) | columns

    async def get(self, keys: list[str], columns: list[str] | None = None) -> list[Columns]:
        episodes = [self._episodes[key] for key in keys]
        return [{name: episode[name] for name in columns or episode} for episode in episodes]

    async def clear(self, keys: list[str]) -> None:
        for key in keys:
            self._episodes.pop(key, None)

    async def live_keys(self) -> int:
        return len(self._episodes)


class LocalRuntime:
    """The `Runtime` whose workers are plain objects in the driver's process."""

    replica_count = 1
    host = "127.0.0.1"

    def __init__(self) -> None:
        self.learners = [Worker("The learner", LearnerWorker(0, 0, local_threads(), CopiedShards))]
        self.reward_models: list[Worker[RewardModelWorker]] = []
        self.services: list[Worker[ReportsProgress]] = []
        self._store = MemoryStore()

    async def start(self) -> None:
        """There is nothing to start."""

    def start_rollout_worker(self, index: int) -> Worker[RolloutWorker]:
        return Worker("The rollout worker", RolloutWorker(local_threads()))

    async def store_opener(self) -> Callable[[], EpisodeStore]:
        return lambda: self._store

    async def close(self, store: EpisodeStore | None) -> None:
        with suppress(TimeoutError):  # after a second stop signal, the learner may still be in an update
            await asyncio.wait_for(self.learners[0].call.close(), timeout=5)
        gc.collect()  # the next run in this process needs the models' memory
