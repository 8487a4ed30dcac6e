"""The paper's batch through the real replay buffer and TransferQueue, between workers that only write and read."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

from benchmarks.plans import model_plan
from benchmarks.workloads import MODEL
from verl_ext.algorithms.group_filter import GroupFilter
from verl_ext.buffer.replay import ReplayBuffer
from verl_ext.config.plan import Plan
from verl_ext.core.episode import EpisodeStore, Reward
from verl_ext.core.summaries import Attempt, Group, Summary
from verl_ext.runtime.ray.actors import spawn
from verl_ext.runtime.ray.runtime import RayRuntime
from verl_ext.runtime.ray.session import ray_session

GROUPS, SIBLINGS, TOKENS, PROMPT = 512, 16, 2048, 256
COLUMNS = {
    "tokens": np.ones(PROMPT + TOKENS, np.int32),
    "trained": np.ones(PROMPT + TOKENS, bool),
    "rollout_log_probs": np.ones(TOKENS, np.float32),
}


class StoreClient:
    """Stands in for a worker: it only writes or reads the columns that a rollout worker and a learner would."""

    async def connect(self, open_store: Callable[[], EpisodeStore]) -> None:
        self._store = await asyncio.to_thread(open_store)

    async def write(self, ticket: int, draw: int) -> Group:
        keys = Attempt(ticket=ticket).keys(SIBLINGS)
        await self._store.put(dict.fromkeys(keys, COLUMNS))
        sizes = {"prompt_length": PROMPT, "response_length": TOKENS, "segment_lengths": (PROMPT + TOKENS,)}
        episodes = [Summary(key=key, draw=draw, reward=Reward(n % 2), **sizes) for n, key in enumerate(keys)]
        return Group(draw=draw, row_index=draw, data_source="load", episodes=tuple(episodes))

    async def read(self, keys: list[str]) -> int:
        return sum(len(row["rollout_log_probs"]) for row in await self._store.get(keys, list(COLUMNS)))


class _Source:
    def __init__(self, writer: StoreClient, store: EpisodeStore) -> None:
        self._writer, self._tickets, self.clear = writer, itertools.count(), store.clear

    async def produce(self, draw: int, transcribe: bool) -> Group:
        return await self._writer.write(next(self._tickets), draw)

    def take_waste(self) -> dict[str, int]:
        return {}


async def _carry(plan: Plan, count: int) -> dict[str, Any]:
    await (runtime := RayRuntime(plan.cluster)).start()
    runtime.learners[0].kill()
    writer, reader = (spawn(name, "StoreClient", StoreClient, {"num_cpus": 0}).call for name in ("Writer", "Reader"))
    open_store = await runtime.store_opener()
    store = await asyncio.to_thread(open_store)
    await asyncio.gather(writer.connect(open_store), reader.connect(open_store))
    buffer = ReplayBuffer(plan.buffer, _Source(writer, store), GroupFilter(None), 0, None)
    seconds, resident = [], [psutil.Process().memory_info().rss]
    for _ in range(count):
        started = time.perf_counter()
        batch = await buffer.collect()
        assert await reader.read(batch.keys) == GROUPS * SIBLINGS * TOKENS
        await store.clear(batch.keys)
        seconds.append(time.perf_counter() - started)
        resident.append(psutil.Process().memory_info().rss)
    assert await store.live_keys() == 0
    await runtime.close(store)
    return {"batch_s": seconds, "driver_bytes": resident}


def carry(count: int) -> dict[str, Any]:
    settings = f"data.train_batch_size={GROUPS}", f"rollout.n={SIBLINGS}", "algorithm.filter_groups.enable=false"
    plan = model_plan(MODEL, *settings, "trainer.device=cpu")
    with ray_session({}, joins=False):
        return asyncio.run(_carry(plan, count))
