"""Building tasks off the event loop: on a thread, or ahead of time in processes. Either gives the same tasks."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from verl_ext.config.settings import DataSettings
from verl_ext.core.errors import RunError, UserError
from verl_ext.core.task import Task
from verl_ext.data.curriculum import Streaks
from verl_ext.data.stream import TaskStream
from verl_ext.data.tasks import RawRow, TaskBuilder
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.processes.pool import Outcome, ProcessPool

AHEAD = 16
"""Draws prefetched for each process."""


class Loader:
    def __init__(self, settings: DataSettings) -> None:
        self._settings, self._thread = settings, ThreadPoolExecutor(1, "loader")
        build = partial(_Building, settings.prompts)
        self.pool = ProcessPool(
            build, settings.dataloader_num_workers, settings.timeout_s, "loader", "trainer.stall_timeout_s"
        )
        self._ahead: defaultdict[TaskStream, dict[int, asyncio.Task[Outcome]]] = defaultdict(dict)
        self._streaks: dict[TaskStream, Streaks | None] = {}

    async def start(self) -> None:
        await self.pool.start()

    async def close(self) -> None:
        for call in (call for calls in self._ahead.values() for call in calls.values()):
            call.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)
        await self.pool.close()

    async def task(self, stream: TaskStream, draw: int, streaks: Streaks | None = None) -> Task:
        """An error in a prefetched row waits until that row is drawn."""
        if not self._settings.dataloader_num_workers:
            return await asyncio.wrap_future(self._thread.submit(stream.task, draw, streaks))
        if streaks is not self._streaks.get(stream):  # which may give the coming draws other rows
            self._streaks[stream] = streaks
            for call in self._ahead.pop(stream, {}).values():
                call.cancel()
        ahead, reach = self._ahead[stream], AHEAD * self._settings.dataloader_num_workers
        for passed in [other for other in ahead if abs(other - draw) > reach]:
            ahead.pop(passed).cancel()
        for coming in range(draw, min(draw + reach, stream.end or draw + reach)):
            if coming not in ahead:
                ahead[coming] = asyncio.create_task(self.pool.call(stream.raw_row(coming, streaks)))
        outcome = await ahead.pop(draw)
        if isinstance(outcome.result, Task):
            return outcome.result
        problem = outcome.death or f"gave no prompt in {self._settings.timeout_s:g} s (trainer.stall_timeout_s)"
        raise outcome.result or RunError(
            f"{stream.raw_row(draw, streaks).where}: a loader {problem}. Check the transform."
        )


class _Building:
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
