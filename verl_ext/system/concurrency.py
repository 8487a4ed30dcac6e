"""Small asyncio helpers: running coroutines concurrently, and running one from synchronous code."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest. It is raised bare, not in an exception group."""

    async def awaited(one: Awaitable[T]) -> T:
        return await one

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one if asyncio.iscoroutine(one) else awaited(one)) for one in work]
    except BaseExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
    return [task.result() for task in tasks]


async def first_of(*work: Coroutine[Any, Any, Any]) -> Any:
    """Return the result, or raise the error, of the coroutine that ends first.

    The others are cancelled but not awaited, because they may be waiting for a dead worker.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but it also works if this thread already runs a loop, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_on_a_thread(work)
    return asyncio.run(work)


def _run_on_a_thread(work: Coroutine[Any, Any, T]) -> T:
    """Wait while another thread runs the coroutine. After Ctrl-C, cancel it and wait until it has cleaned up."""

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(work)

    loop = asyncio.new_event_loop()
    with ThreadPoolExecutor(max_workers=1, thread_name_prefix="loop") as thread:
        try:
            return thread.submit(run).result()
        except KeyboardInterrupt:
            for task in asyncio.all_tasks(loop):
                loop.call_soon_threadsafe(task.cancel)
            raise
