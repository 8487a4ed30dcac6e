"""Building tasks off the event loop: on a thread, or ahead of time in processes. Either gives the same tasks."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from verl_ext.config.settings import DataSettings
from verl_ext.core.errors import RunError, UserError
from verl_ext.core.task import Task
from verl_ext.data.curriculum import DropCounts
from verl_ext.data.stream import TaskStream
from verl_ext.data.tasks import RawRow, TaskBuilder
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.processes.pool import Outcome, ProcessPool

PREFETCH_DRAWS = 16
"""How many draws are prefetched for each process."""


class Loader:
    """Turns draws into tasks for the driver. With `data.dataloader_num_workers`, a pool prefetches the coming ones."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings, self._thread = settings, ThreadPoolExecutor(1, "loader")
        build = partial(_TaskHandler, settings.prompts)
        self.pool = ProcessPool(
            build, settings.dataloader_num_workers, settings.timeout_s, "loader", "trainer.stall_timeout_s"
        )
        self._prefetched: defaultdict[TaskStream, dict[int, asyncio.Task[Outcome]]] = defaultdict(dict)
        self._drop_counts: dict[TaskStream, DropCounts | None] = {}

    async def start(self) -> None:
        await self.pool.start()

    async def close(self) -> None:
        for call in (call for calls in self._prefetched.values() for call in calls.values()):
            call.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)
        await self.pool.close()

    async def task(self, stream: TaskStream, draw: int, drop_counts: DropCounts | None = None) -> Task:
        """Return the task of a draw. An error in a prefetched row is raised only once that row is drawn."""
        if not self._settings.dataloader_num_workers:
            return await asyncio.wrap_future(self._thread.submit(stream.task, draw, drop_counts))
        if drop_counts is not self._drop_counts.get(stream):  # The coming draws may now get other rows.
            self._drop_counts[stream] = drop_counts
            for call in self._prefetched.pop(stream, {}).values():
                call.cancel()
        prefetched, window = self._prefetched[stream], PREFETCH_DRAWS * self._settings.dataloader_num_workers
        for passed in [other for other in prefetched if abs(other - draw) > window]:
            prefetched.pop(passed).cancel()
        for coming in range(draw, min(draw + window, stream.end or draw + window)):
            if coming not in prefetched:
                prefetched[coming] = asyncio.create_task(self._build_in_pool(stream, coming, drop_counts))
        outcome = await prefetched.pop(draw)
        if isinstance(outcome.result, Task):
            return outcome.result
        problem = outcome.death or f"gave no prompt in {self._settings.timeout_s:g} s (trainer.stall_timeout_s)"
        raise outcome.result or RunError(
            f"{stream.raw_row(draw, drop_counts).where}: a loader {problem}. Check the transform."
        )

    async def _build_in_pool(self, stream: TaskStream, draw: int, drop_counts: DropCounts | None) -> Outcome:
        # The row is read inside this coroutine, so that a generator's error waits for its draw too.
        return await self.pool.call(stream.raw_row(draw, drop_counts))


class _TaskHandler:
    """Builds tasks in a process of the pool."""

    capacity = 1

    def __init__(self, settings: DataSettings) -> None:
        self._builder = TaskBuilder(settings, load_tokenizer(settings.model))

    def prepare(self, row: RawRow) -> None:
        """Nothing is left to load."""

    def begin(self, row: RawRow) -> Awaitable[Task | UserError]:
        try:
            return asyncio.sleep(0, self._builder.build(row))
        except UserError as error:
            return asyncio.sleep(0, error)
