"""Collecting batches ahead of the trainer, as far as the schedule allows.

A background task collects one batch after another. Before each, it waits for the trainer to `release` the version that
the batch needs, and then for the engines, which validation may hold. The trainer waits in `next_batch`.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from verl_ext.algorithms.base import Algorithm
from verl_ext.algorithms.group_filter import Verdict
from verl_ext.buffer.batch import Batch
from verl_ext.buffer.partial import PartialBuffer
from verl_ext.buffer.replay import ReplayBuffer
from verl_ext.config.settings import BufferSettings
from verl_ext.core.progress import OpenDraw, Progress
from verl_ext.core.summaries import Group
from verl_ext.data.curriculum import DropCounts
from verl_ext.run.schedule import Schedule
from verl_ext.run.training_tasks import TrainingTasks
from verl_ext.runtime.open_rollout import OpenRollout
from verl_ext.runtime.workers import Workers
from verl_ext.system.timeline import span


class Collector:
    """Drives the replay buffer batch by batch, and connects it to the tasks and the workers."""

    def __init__(
        self,
        settings: BufferSettings,
        schedule: Schedule,
        algorithm: Algorithm,
        workers: Workers,
        tasks: TrainingTasks,
        progress: Progress,
        end: int | None,
        drop_counts: DropCounts | None,
    ) -> None:
        """`end` is the first draw past the last epoch, if there is one. `drop_counts` is the curriculum's state."""
        self._schedule = schedule
        self._workers = workers
        self._tasks = tasks
        self._drop_counts = drop_counts
        self.buffer = (
            PartialBuffer(settings, self, algorithm.judge, progress, end)
            if settings.trainer.has_partial_schedule
            else ReplayBuffer(settings, self, algorithm.judge, progress.cursor, end)
        )
        self._batches: asyncio.Queue[Batch | Exception | None] = asyncio.Queue()
        self._engines_lock = asyncio.Lock()
        self._version_released = asyncio.Event()
        self._collecting: asyncio.Task[None] | None = None

    def release(self, progress: Progress) -> None:
        """Announce that this step's weights are published, so that batches which wait for them can begin."""
        self._released = progress
        if not self._collecting:
            self._collecting = asyncio.create_task(self._collect_all(progress.step + 1))
        self._version_released.set()
        if isinstance(self.buffer, ReplayBuffer):
            self.buffer.reconsider()

    async def next_batch(self) -> Batch | None:
        """Return the next batch, or None after the last epoch. An error is raised only after the batches before it."""
        batch = await self._batches.get()
        if isinstance(batch, Exception):
            raise batch
        return batch

    @asynccontextmanager
    async def engines_at(self, version: int) -> AsyncIterator[None]:
        """Hold the engines at `version`, so that nobody else changes their weights meanwhile."""
        # Under the free schedule the engines always have the newest version, and are shared.
        if self._schedule.settings.has_free_schedule:
            yield
            return
        async with self._engines_lock:
            oldest_published = self._workers.weights.versions[0]
            await self._workers.replicas.switch_to(max(version, oldest_published))
            yield

    async def stop(self) -> None:
        """End generation and clear the keys of batches that will not be trained."""
        if self._collecting:
            self._collecting.cancel()
            await asyncio.wait([self._collecting])
        await self.buffer.close()
        while not self._batches.empty():
            if isinstance(batch := self._batches.get_nowait(), Batch):
                await self.clear(batch.keys)

    async def clear_open_draws(self) -> None:
        """Clear the answers of the open draws, which `stop` leaves for the last checkpoint."""
        if isinstance(self.buffer, PartialBuffer):
            await self.buffer.clear_answers()

    async def _collect_all(self, number: int) -> None:
        """Queue the batches from batch `number` on. After them may come None, if the data ran out, or an error."""
        try:
            while not self._schedule.is_over(number - 1):
                batch = await self._collect(number)
                self._batches.put_nowait(batch)
                if batch is None:
                    return
                number += 1
        except Exception as error:
            self._batches.put_nowait(error)

    async def _collect(self, number: int) -> Batch | None:
        version = self._schedule.version_for(number)
        while self._released.step < version:
            self._version_released.clear()
            await self._version_released.wait()
        async with self.engines_at(version):
            with span("collect"):
                if isinstance(self.buffer, PartialBuffer):
                    batch = await self.buffer.collect(trained_step=self._released.step)
                else:
                    batch = await self.buffer.collect(
                        version, lambda: self._schedule.batches_ahead(number, self._released.step)
                    )
        if batch and self._drop_counts:
            unjudged = Verdict.FAILED, Verdict.DROPPED
            kept_by_row = ((row, verdict is Verdict.KEPT) for row, verdict in batch.outcomes if verdict not in unjudged)
            self._drop_counts = batch.drop_counts = self._drop_counts.after(kept_by_row)
        return batch

    # The methods below are those that the replay buffer calls on its source.

    async def produce(self, draw: int, transcribe: bool) -> Group:
        task = await self._tasks.of_draw(draw, self._drop_counts)
        return await self._workers.replicas.play(task, transcribe=transcribe)

    def open(self, draw: int, restored: OpenDraw | None) -> OpenRollout:
        tasks = self._tasks
        load_task = (
            partial(tasks.of_open_draw, restored) if restored else partial(tasks.of_draw, draw, self._drop_counts)
        )
        return OpenRollout(self._workers.replicas, load_task, restored)

    async def final_rewards(self, group: Group) -> list[float]:
        return await self._workers.learners.final_rewards(group.included_episodes, self._released.kl_coefficient)

    async def clear(self, keys: list[str]) -> None:
        await self._workers.store.clear(keys)

    def take_waste(self) -> dict[str, int]:
        """Return the counts of wasted work since the last call."""
        waste = dict(self._workers.replicas.waste)
        self._workers.replicas.waste.clear()
        return waste
