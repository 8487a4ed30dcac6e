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
        self._settings = settings
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="loader")
        without_rows = settings.prompts  # a process is sent each row that it needs
        self.pool = ProcessPool(
            partial(_TaskHandler, without_rows),
            settings.dataloader_num_workers,
            settings.timeout_s,
            label="loader",
            timeout_key="trainer.stall_timeout_s",
        )
        self._prefetched: defaultdict[TaskStream, dict[int, asyncio.Task[Outcome]]] = defaultdict(dict)
        """By stream and draw, the calls to the pool whose tasks have not been asked for yet."""
        self._drop_counts: dict[TaskStream, DropCounts | None] = {}
        """By stream, the drop counts with which the prefetched rows were chosen."""

    async def start(self) -> None:
        await self.pool.start()

    async def close(self) -> None:
        for calls in self._prefetched.values():
            for call in calls.values():
                call.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)
        await self.pool.close()

    async def task(self, stream: TaskStream, draw: int, drop_counts: DropCounts | None = None) -> Task:
        """Return the task of a draw. An error in a prefetched row is raised only once that row is drawn.

        `drop_counts` is the state of the curriculum, if there is one. It has a say in which row a draw gets.
        """
        if not self._settings.dataloader_num_workers:
            return await asyncio.wrap_future(self._thread.submit(stream.task, draw, drop_counts))
        self._prefetch(stream, draw, drop_counts)
        outcome = await self._prefetched[stream].pop(draw)
        if isinstance(outcome.result, Task):
            return outcome.result
        if isinstance(outcome.result, UserError):
            raise outcome.result
        problem = outcome.crash_reason or f"gave no prompt in {self._settings.timeout_s:g} s (trainer.stall_timeout_s)"
        raise RunError(f"{stream.raw_row(draw, drop_counts).where}: a loader {problem}. Check the transform.")

    async def task_of_row(self, stream: TaskStream, draw: int, row: int) -> Task:
        """Return the task of a draw whose row is known."""
        return await asyncio.wrap_future(self._thread.submit(stream.task_of_row, draw, row))

    def _prefetch(self, stream: TaskStream, draw: int, drop_counts: DropCounts | None) -> None:
        """Have the pool build `draw` and the draws after it, and cancel the calls that are no longer of use."""
        # `DropCounts` is immutable, so another object means new counts, under which a draw may get another row.
        if drop_counts is not self._drop_counts.get(stream):
            self._drop_counts[stream] = drop_counts
            for call in self._prefetched.pop(stream, {}).values():
                call.cancel()
        calls = self._prefetched[stream]
        window = PREFETCH_DRAWS * self._settings.dataloader_num_workers
        for distant in [other for other in calls if abs(other - draw) > window]:
            calls.pop(distant).cancel()
        stop = draw + window
        if stream.end is not None:
            assert draw < stream.end, f"draw {draw} is past the stream's {stream.end} draws"
            stop = min(stop, stream.end)
        for coming in range(draw, stop):
            if coming not in calls:
                calls[coming] = asyncio.create_task(self._build_in_pool(stream, coming, drop_counts))

    async def _build_in_pool(self, stream: TaskStream, draw: int, drop_counts: DropCounts | None) -> Outcome:
        # The row is read inside this coroutine, so that a generator's error waits for its draw too.
        return await self.pool.call(stream.raw_row(draw, drop_counts))


class _TaskHandler:
    """The `PoolHandler` of a loader process. It builds one task at a time."""

    capacity = 1

    def __init__(self, settings: DataSettings) -> None:
        self._builder = TaskBuilder(settings, load_tokenizer(settings.model))

    def prepare(self, row: RawRow) -> None:
        """Nothing is left to load."""

    def begin(self, row: RawRow) -> Awaitable[Task | UserError]:
        """Build the task right away. A fault in the row is returned, for the driver to raise."""
        try:
            return _ready(self._builder.build(row))
        except UserError as error:
            return _ready(error)


async def _ready(result: Task | UserError) -> Task | UserError:
    """Wrap a finished result in the awaitable that the pool expects."""
    return result
