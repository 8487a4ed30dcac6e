"""The paper's batch through the real replay buffer and TransferQueue, between workers that only write and read."""

import asyncio
import itertools
import time
from typing import Any

import psutil
import torch

from benchmarks.plans import model_plan
from benchmarks.workloads import MODEL
from verl_ext.algorithms.group_filter import GroupFilter
from verl_ext.buffer.replay import ReplayBuffer
from verl_ext.config.plan import Plan
from verl_ext.core.records import Group, Tag, answer_keys
from verl_ext.runtime.ray.actors import Remote, all_answered, together
from verl_ext.runtime.ray.placement import Placement
from verl_ext.runtime.ray.queue import queue_address, spawn_queue
from verl_ext.runtime.ray.session import ray_session
from verl_ext.runtime.ray.store import QueueAddress, Store

GROUPS, SIBLINGS, TOKENS, PROMPT = 512, 16, 2048, 256


class Porter:
    """Moves the columns that a rollout worker writes and a learner reads, with the default settings."""

    async def connect(self, address: QueueAddress) -> None:
        self._store = await asyncio.to_thread(Store, address)

    async def write(self, ticket: int, draw: int) -> Group:
        keys = answer_keys(ticket, SIBLINGS)
        columns = {
            "prompt": torch.ones(PROMPT, dtype=torch.int32),
            "response": torch.ones(TOKENS, dtype=torch.int32),
            "rollout_log_probs": torch.ones(TOKENS),
            "record": torch.ones(4 * (PROMPT + TOKENS), dtype=torch.uint8),
        }
        await self._store.put(dict.fromkeys(keys, columns))
        sizes = {"prompt_length": PROMPT, "response_length": TOKENS}
        tags = [Tag(key=key, draw=draw, score=i % 2, extras={"acc": i % 2}, **sizes) for i, key in enumerate(keys)]
        return Group(draw=draw, row=draw, data_source="load", tags=tuple(tags))

    async def read(self, tags: list[Tag]) -> int:
        rows = await self._store.get([tag.key for tag in tags], ["prompt", "response", "rollout_log_probs"])
        return sum(len(row["response"]) for row in rows)


class _Source:
    def __init__(self, writer: Remote, store: Store) -> None:
        self._writer, self._tickets, self.clear = writer, itertools.count(), store.clear

    async def produce(self, draw: int) -> Group:
        return await self._writer.call("write", next(self._tickets), draw)

    def take_waste(self) -> dict[str, int]:
        return {}


async def _carry(plan: Plan, count: int) -> dict[str, Any]:
    await (placement := Placement()).reserve(plan)
    options = placement.rollout_seats(plan)[0].actor_options(plan)
    writer, reader = (Remote.spawn(name, __name__, "Porter", options) for name in ("Writer", "Reader"))
    queue = spawn_queue(plan, placement.nodes)
    address = await queue_address(queue)
    store = await asyncio.to_thread(Store, address)
    await together(porter.call("connect", address) for porter in (writer, reader))
    buffer = ReplayBuffer(plan, _Source(writer, store), GroupFilter(plan.config.algorithm.filter_groups, None), 0, None)
    seconds, resident = [], [psutil.Process().memory_info().rss]
    for _ in range(count):
        started = time.perf_counter()
        batch = await buffer.collect()
        assert await reader.call("read", batch.tags) == GROUPS * SIBLINGS * TOKENS
        await store.clear(batch.keys)
        seconds.append(time.perf_counter() - started)
        resident.append(psutil.Process().memory_info().rss)
    assert await store.live_keys() == 0
    await all_answered()
    store.close()
    return {"batch_s": seconds, "driver_bytes": resident}


def carry(count: int) -> dict[str, Any]:
    settings = f"data.train_batch_size={GROUPS}", f"rollout.n={SIBLINGS}", "algorithm.filter_groups.enable=false"
    plan = model_plan(MODEL, *settings, "trainer.device=cpu")
    with ray_session(plan.config):
        return asyncio.run(_carry(plan, count))
