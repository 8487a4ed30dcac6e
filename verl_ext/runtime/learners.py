"""The learner ranks, as the driver sees them."""

import asyncio
from pathlib import Path
from typing import Any

from verl_ext.config.plan import Plan
from verl_ext.core.records import Tag, Update
from verl_ext.runtime.ray.actors import Remote, together
from verl_ext.runtime.ray.placement import Seat
from verl_ext.user_code.files import UserCode


class Learners:
    def __init__(self, plan: Plan, seats: list[Seat]) -> None:
        self._seats = seats
        self.ranks = [
            Remote.spawn(
                f"Learner rank {rank}",
                "verl_ext.runtime.ray.learner_actor",
                "LearnerActor",
                seat.actor_options(plan, learner=True),
            )
            for rank, seat in enumerate(seats)
        ]
        self._scoring = asyncio.Lock()

    async def all(self, method: str, *arguments: Any) -> list[Any]:
        return await together(rank.call(method, *arguments) for rank in self.ranks)

    async def load(
        self, plan: Plan, code: dict[str, UserCode], total_steps: int | None, nodes: int
    ) -> tuple[list[str], str]:
        """Return notes for the user, and the base model's fingerprint."""
        host = self._seats[0].node.address
        port, *_ = await together(
            rank.call("take_seat", plan, index, seat.gpu_index, seat.threads, host)
            for index, (rank, seat) in enumerate(zip(self.ranks, self._seats, strict=True))
        )
        return (await self.all("load", plan, code, total_steps, host, port, nodes))[0]

    async def update(self, step: int, tags: list[Tag], kl_coefficient: float) -> Update:
        return (await self.all("update", step, tags, kl_coefficient))[0]

    async def final_rewards(self, tags: list[Tag], kl_coefficient: float) -> list[float]:
        """One group a call, so that its bits do not depend on which others are waiting."""
        async with self._scoring:
            call = asyncio.ensure_future(self.all("final_rewards", tags, kl_coefficient))
            try:
                shares = await asyncio.shield(call)
            except asyncio.CancelledError:
                await call  # the ranks write to this group's keys, which must not be cleared before that
                raise
        rewards = {key: reward for share in shares for key, reward in share.items()}
        return [rewards[tag.key] for tag in tags]

    async def publish(self, number: int, oldest_needed: int, checkpoint: Path | None = None) -> list[list[Any]]:
        shares = await self.all("publish", number, oldest_needed, checkpoint)
        return [list(bucket) for bucket in zip(*filter(None, shares), strict=True)]

    async def dump_text(self, keys: list[str], training: bool) -> str:
        return await self.ranks[0].call("dump_text", keys, training)
