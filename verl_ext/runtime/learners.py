"""The learner ranks, as the driver sees them. A call goes to all of them."""

import asyncio
from collections.abc import Awaitable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from verl_ext.checkpoint import export, names
from verl_ext.checkpoint.files import Checksums
from verl_ext.checkpoint.ownership import put_aside
from verl_ext.config.settings import LearnerSettings, WeightSettings
from verl_ext.core.errors import WorkerLost
from verl_ext.core.summaries import Summary, Update
from verl_ext.system.concurrency import together

if TYPE_CHECKING:
    from verl_ext.learner.worker import LearnerWorker

T = TypeVar("T")


class Learners:
    def __init__(self, ranks: "list[LearnerWorker]", host: str) -> None:
        self.ranks, self._host = ranks, host
        self.turn = asyncio.Lock()
        """Held for a call with collectives, so that all ranks take such calls in one order."""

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
        async with self.turn:
            return (await together(rank.update(step, batch, kl_coefficient) for rank in self.ranks))[0]

    async def are_alive(self) -> bool:
        try:
            await asyncio.wait_for(together(rank.progress() for rank in self.ranks), 10)
        except (TimeoutError, WorkerLost):
            return False
        return True

    async def are_as_before_update(self) -> bool:
        try:
            return all(await asyncio.wait_for(together(rank.is_as_before_update() for rank in self.ranks), 30))
        except (TimeoutError, WorkerLost):
            return False

    async def final_rewards(self, group: list[Summary], kl_coefficient: float) -> list[float]:
        """One group a call, so that its bits do not depend on which others are waiting."""
        async with self.turn:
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
        parts = await _all_ended(rank.write_snapshot(folder) for rank in self.ranks)
        return {name: checksum for part in parts for name, checksum in part.items()}

    async def damaged_files(self, folder: Path, checksums: Checksums) -> dict[str, str]:
        files, count = sorted(checksums.items()), len(self.ranks)
        parts = await together(rank.damaged_files(folder, dict(files[n::count])) for n, rank in enumerate(self.ranks))
        return {name: problem for part in parts for name, problem in part.items()}

    async def ensure_export(self, checkpoint: Path) -> bool:
        """Give the checkpoint a whole Hugging Face folder. Return whether a damaged one was replaced."""
        output = checkpoint / names.EXPORT
        if (checksums := export.recorded_checksums(output)) and not await self.damaged_files(output, checksums):
            return False
        if existed := output.exists():
            put_aside(output, "damaged")  # the user may have edited it on purpose
        with export.draft_of(output) as draft:
            shares = await _all_ended(rank.write_export(checkpoint, draft) for rank in self.ranks)
            await asyncio.to_thread(export.complete, draft, shares, output)
        return existed


async def _all_ended(writing: Iterable[Awaitable[T]]) -> list[T]:
    """Wait for all even if one fails, lest the others write into a deleted folder."""
    tasks = [asyncio.ensure_future(own) for own in writing]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
