"""Ray's shell around a rollout worker."""

import asyncio
import importlib
from typing import Any

from verl_ext.config.plan import Plan
from verl_ext.core.records import Group
from verl_ext.core.task import Prompt
from verl_ext.rewards import RewardSpec
from verl_ext.rollout.worker import RolloutWorker
from verl_ext.runtime.ray import object_store as weights
from verl_ext.runtime.ray.store import QueueAddress, Store
from verl_ext.system.timeline import keep_spans, trace_events


class RolloutActor:
    _worker: RolloutWorker

    def __init__(self, engine: str) -> None:
        if engine == "torch":  # now, while the queue is still starting
            importlib.import_module("verl_ext.engines.torch.engine")

    async def load(self, plan: Plan, spec: RewardSpec, threads: int) -> list[str]:
        """Start the engine and the scoring processes, in place of any earlier ones. Return the engine's notes."""
        await self.close()
        keep_spans(bool(plan.config.trainer.profile_steps))
        self._worker = await RolloutWorker.start(plan, spec, threads, lambda rows: self._store.put(rows))
        return self._worker.engine.notes

    async def connect(self, address: QueueAddress) -> None:
        self._store = await asyncio.to_thread(Store, address)

    async def produce(self, ticket: int, prompt: Prompt, validation: bool) -> Group | int:
        return await self._worker.produce(ticket, prompt, validation)

    async def abort(self, ticket: int) -> None:
        self._worker.abort(ticket)

    async def pause(self, sleep: bool) -> None:
        await self._worker.pause(sleep)

    async def use(self, number: int, version: weights.Version) -> None:
        await self._worker.load(number, weights.whole_buckets(version))

    async def progress(self) -> int | None:
        return self._worker.progress if "_worker" in vars(self) else None

    async def timeline(self, name: str, since: float) -> list[dict[str, Any]]:
        return trace_events(name, since)

    async def close(self) -> None:
        if worker := vars(self).pop("_worker", None):
            await worker.close()
