"""The rollout workers, as the driver sees them: least-loaded dispatch, weight versions and replacement."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from typing import Any

from verl_ext.config.plan import Plan
from verl_ext.core.errors import RunError, WorkerLost
from verl_ext.core.records import Group, answer_keys
from verl_ext.core.task import Prompt
from verl_ext.rewards import RewardSpec
from verl_ext.runtime.ray.actors import Remote, together, until_lost
from verl_ext.runtime.ray.placement import Seat
from verl_ext.runtime.ray.store import QueueAddress, Store

logger = logging.getLogger(__name__)


class _Replica:
    def __init__(self, name: str, seat: Seat, plan: Plan) -> None:
        self.name, self.seat = name, seat
        self.groups = 0
        self.changing = asyncio.Lock()
        """Held while its weights or its process change."""
        self.spawn(plan)

    def spawn(self, plan: Plan) -> None:
        self.remote = Remote.spawn(
            self.name, "verl_ext.runtime.ray.rollout_actor", "RolloutActor", self.seat.actor_options(plan), plan.engine
        )
        self.version: int | None = 0
        """Of its weights; None while it is paused."""


class Rollouts:
    def __init__(self, plan: Plan, seats: list[Seat]) -> None:
        self._replicas = [_Replica(f"Rollout worker {index}", seat, plan) for index, seat in enumerate(seats)]
        self._tickets = itertools.count()
        self._busy_s, self._busy_since = 0.0, 0.0

    @property
    def remotes(self) -> list[Remote]:
        return [replica.remote for replica in self._replicas]

    @property
    def busy_s(self) -> float:
        """Time so far with at least one group under way."""
        return self._busy_s + (time.monotonic() - self._busy_since if self._groups else 0)

    async def load(self, plan: Plan, spec: RewardSpec) -> list[str]:
        self._plan, self._spec, self._replaced = plan, spec, 0
        self._wanted: int | None = 0
        self.versions: dict[int, list[list[Any]]] = {}
        self.waste: Counter[str] = Counter()
        for replica in self._replicas:
            replica.version = 0
        return (await together(r.remote.call("load", plan, spec, r.seat.threads) for r in self._replicas))[0]

    async def connect(self, address: QueueAddress, store: Store) -> None:
        self._address, self._store = address, store
        await together(remote.call("connect", address) for remote in self.remotes)

    async def use(self, version: int | None) -> None:
        """Load a published version on every worker, or pause them all (None)."""
        self._wanted = version
        await together(self._ready(replica) for replica in self._replicas)

    async def produce(self, prompt: Prompt, validation: bool = False) -> Group:
        rollout = self._plan.config.rollout
        replica = min(self._replicas, key=lambda replica: replica.groups)
        self._count(replica, +1)
        try:
            while True:
                remote, ticket = replica.remote, next(self._tickets)
                keys = answer_keys(ticket, rollout.val_kwargs.n if validation else rollout.n)
                try:
                    async with replica.changing:  # wait for a replacement or a load to end
                        remote = replica.remote
                    return await self._generate(remote, ticket, prompt, validation, keys)
                except WorkerLost as loss:
                    self.waste["draws_redone"] += 1
                    await asyncio.shield(self._recover(replica, remote, loss, keys))
        finally:
            self._count(replica, -1)

    async def watch(self) -> None:
        """Replace workers that die or stall while no draw would notice. It ends only by raising."""
        await together(self._watch(replica) for replica in self._replicas)

    @property
    def _groups(self) -> int:
        return sum(replica.groups for replica in self._replicas)

    def _count(self, replica: _Replica, change: int) -> None:
        self._busy_s, self._busy_since = self.busy_s, time.monotonic()
        replica.groups += change

    async def _generate(self, remote: Remote, ticket: int, prompt: Prompt, validation: bool, keys: list[str]) -> Group:
        call = remote.call("produce", ticket, prompt, validation)
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            while not call.done():
                remote.handle.call.remote("abort", ticket)
                await asyncio.wait([call], timeout=1)
            result = None if call.exception() else call.result()
            self.waste["tokens_wasted"] += result.tokens if isinstance(result, Group) else result or 0
            if not isinstance(result, int):
                await self._store.clear(keys)
            raise

    async def _watch(self, replica: _Replica) -> None:
        while True:
            async with replica.changing:
                remote = replica.remote
            loss = await until_lost(remote, self._plan.config.trainer.stall_timeout_s)
            remote.kill()  # whoever waits for a stalled worker now gets an error
            await self._recover(replica, remote, loss, [])

    async def _recover(self, replica: _Replica, lost: Remote, loss: WorkerLost, keys: list[str]) -> None:
        await self._ready(replica, (lost, loss))
        await self._store.clear(keys)

    async def _ready(self, replica: _Replica, failure: tuple[Remote, WorkerLost] | None = None) -> None:
        """Bring a replica to the wanted version, replacing its process if that is lost."""
        async with replica.changing:
            loss = failure[1] if failure and failure[0] is replica.remote else None
            while loss or replica.version != self._wanted:
                try:
                    if loss:
                        await self._replace(replica, loss)
                    loss, wanted = None, self._wanted
                    if wanted is None:
                        await replica.remote.call("pause", self._plan.config.rollout.free_cache_engine)
                    elif wanted != replica.version:
                        await replica.remote.call("use", wanted, self.versions[wanted])
                    replica.version = wanted
                except WorkerLost as again:
                    if loss:  # the replacement failed too, so its node or the queue is gone
                        raise
                    loss = again

    async def _replace(self, replica: _Replica, loss: WorkerLost) -> None:
        limits = self._plan.config.trainer
        self._replaced += 1
        if self._replaced > limits.max_restarts * len(self._replicas):
            raise RunError(f"{loss}\nRollout workers were lost {self._replaced} times (trainer.max_restarts).")
        if self._plan.shares_gpus:  # a new vLLM cannot measure its memory beside a learner that is at work
            raise loss
        logger.warning("%s It is replaced, and its draws are done again with the same seeds.", loss)
        replica.remote.kill()
        replica.spawn(self._plan)
        calls = (
            replica.remote.call("load", self._plan, self._spec, replica.seat.threads),
            replica.remote.call("connect", self._address),
        )
        try:
            await asyncio.wait_for(together(calls), max(limits.stall_timeout_s, 600))
        except TimeoutError:
            raise WorkerLost(f"{replica.name} did not start again in time (trainer.stall_timeout_s).") from None
