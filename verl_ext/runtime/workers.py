"""All of a run's workers: starting them side by side, watching them, and ending them."""

import asyncio
import json
from contextlib import suppress

from verl_ext.config.plan import Plan
from verl_ext.core.errors import WorkerLost
from verl_ext.rewards import RewardSpec
from verl_ext.runtime.learners import Learners
from verl_ext.runtime.ray.actors import Remote, all_answered, together, until_lost
from verl_ext.runtime.ray.placement import Placement
from verl_ext.runtime.ray.queue import queue_address, spawn_queue
from verl_ext.runtime.ray.store import Store
from verl_ext.runtime.replicas import Rollouts
from verl_ext.system.timeline import keep_spans, trace_events
from verl_ext.user_code.files import UserCode


class Fleet:
    store: Store

    def __init__(self) -> None:
        self._placement, self._spawned = Placement(), False

    async def spawn(self, plan: Plan) -> None:
        await self._placement.reserve(plan)
        self.rollouts = Rollouts(plan, self._placement.rollout_seats(plan))
        self.learners = Learners(plan, self._placement.learner_seats(plan))
        self.queue = spawn_queue(plan, self._placement.nodes)
        self._spawned = True
        address = await queue_address(self.queue)
        self.store = await asyncio.to_thread(Store, address)
        await together([self.rollouts.connect(address, self.store), self.learners.all("connect", address)])

    async def load(
        self, plan: Plan, reward: RewardSpec, code: dict[str, UserCode], total_steps: int | None
    ) -> list[str]:
        """Load the models and return notes for the user. Workers can serve one run after another."""
        self._plan = plan
        keep_spans(bool(plan.config.trainer.profile_steps))
        engines = asyncio.ensure_future(self.rollouts.load(plan, reward))
        if plan.shares_gpus:  # vLLM sizes its cache by the memory that is free, so it goes first
            await engines
            await self.rollouts.use(None)
        notes, (learner_notes, self.base_fingerprint) = await together(
            [engines, self.learners.load(plan, code, total_steps, len(self._placement.nodes))]
        )
        return notes + learner_notes

    async def watch(self) -> None:
        """Raise when a worker that cannot simply be replaced is lost."""
        await together([self.rollouts.watch(), *map(self._raise_when_lost, self._stateful)])

    async def first_loss(self) -> WorkerLost | None:
        """Find a dead worker, which is the likely cause of whatever another has just raised."""
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(together(remote.probe() for remote in self._stateful), 10)
        except WorkerLost as loss:
            return loss
        return None

    async def timeline(self, since: float) -> str:
        remotes = self.rollouts.remotes + self.learners.ranks
        parts = await together(remote.call("timeline", remote.name, since) for remote in remotes)
        events = [event for part in [trace_events("Driver", since), *parts] for event in part]
        return json.dumps({"traceEvents": events})

    async def kill(self) -> None:
        if self._spawned:  # engines and scoring processes get a moment to end in good order
            with suppress(TimeoutError, WorkerLost):
                await asyncio.wait_for(together(remote.call("close") for remote in self.rollouts.remotes), 5)
        for remote in self.rollouts.remotes + self._stateful if self._spawned else ():
            remote.kill()
        self._placement.release()
        await all_answered()

    def disconnect(self) -> None:
        if store := vars(self).pop("store", None):
            store.close()

    @property
    def _stateful(self) -> list[Remote]:
        return [*self.learners.ranks, *self.queue] if self._spawned else []

    async def _raise_when_lost(self, remote: Remote) -> None:
        raise await until_lost(remote, self._plan.config.trainer.stall_timeout_s)
