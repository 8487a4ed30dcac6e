"""The learner ranks, as the driver sees them. A call goes to all of them."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from verl_ext.checkpoint.files import Checksums
from verl_ext.config.settings import LearnerSettings, WeightSettings
from verl_ext.core.summaries import Summary, Update
from verl_ext.system.concurrency import together

if TYPE_CHECKING:
    from verl_ext.learner.worker import LearnerWorker


class Learners:
    def __init__(self, ranks: "list[LearnerWorker]", host: str) -> None:
        self.ranks, self._host = ranks, host
        self._scoring = asyncio.Lock()

    async def load(
        self, settings: LearnerSettings, weights: WeightSettings, total_steps: int | None, profiles: bool
    ) -> list[str]:
        """Return notes for the user."""
        port, *_ = await together(rank.begin(settings, self._host, profiles) for rank in self.ranks)
        loaded = await together(rank.load(weights, total_steps, self._host, port) for rank in self.ranks)
        notes, self.base_fingerprint = loaded[0]
        return notes

    async def restore(self, checkpoint: Path, with_reference: bool) -> None:
        await together(rank.restore(checkpoint, with_reference) for rank in self.ranks)

    async def update(self, step: int, batch: list[Summary], kl_coefficient: float) -> Update:
        return (await together(rank.update(step, batch, kl_coefficient) for rank in self.ranks))[0]

    async def final_rewards(self, group: list[Summary], kl_coefficient: float) -> list[float]:
        """One group a call, so that its bits do not depend on which others are waiting."""
        async with self._scoring:
            call = asyncio.create_task(together(rank.final_rewards(group, kl_coefficient) for rank in self.ranks))
            try:
                parts = await asyncio.shield(call)
            except asyncio.CancelledError:
                await call  # the ranks write to this group's keys, which must not be cleared before that
                raise
        rewards = {key: reward for part in parts for key, reward in part.items()}
        return [rewards[episode.key] for episode in group]

    async def snapshot(self, versions: list[int], copied: bool) -> None:
        await together(rank.snapshot(versions, copied) for rank in self.ranks)

    async def write_snapshot(self, folder: Path) -> Checksums:
        """Wait for all even if one fails, lest the others write into a deleted folder."""
        checksums: Checksums = {}
        for part in await asyncio.gather(*(rank.write_snapshot(folder) for rank in self.ranks), return_exceptions=True):
            if isinstance(part, BaseException):
                raise part
            checksums |= part
        return checksums
