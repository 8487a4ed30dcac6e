"""Detecting a worker that has died or stalled."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from verl_ext.core.errors import WorkerLost
from verl_ext.runtime.base import ReportsActivity, ReportsProgress, Worker
from verl_ext.system.concurrency import first_of

T = TypeVar("T")
# A process can be active in an endless loop, so the total wait is capped at this many times the idle limit.
_MAX_TOTAL_FACTOR = 20


async def while_active(
    work: Coroutine[Any, Any, T], workers: Sequence[ReportsActivity], limit_s: float, usual_s: float = 0
) -> T:
    """Await `work`, and raise `TimeoutError` once all the workers have been idle for `limit_s`.

    Active workers time out too, after `_MAX_TOTAL_FACTOR * max(limit_s, usual_s)` in all. `usual_s` is how long the
    work may normally take. Idle time is counted in polls, so a worker that does not even answer them gets up to twice
    `limit_s`.
    """

    async def until_idle() -> None:
        interval_s = min(5, limit_s / 4)
        idle_s = 0.0
        while idle_s < limit_s:
            await asyncio.sleep(interval_s)
            polls = [asyncio.wait_for(worker.is_active(), interval_s) for worker in workers]
            replies = await asyncio.gather(*polls, return_exceptions=True)  # a failed poll counts as idle
            idle_s = 0 if True in replies else idle_s + interval_s
        raise TimeoutError

    async with asyncio.timeout(_MAX_TOTAL_FACTOR * max(limit_s, usual_s)):
        return await first_of(work, until_idle())


async def until_lost(worker: Worker[ReportsProgress], stall_timeout_s: float) -> WorkerLost:
    """Wait until the worker dies, or has work but makes no progress for too long. Return the error that says which."""
    interval_s = min(2, stall_timeout_s / 4)
    last_progress: int | None = None
    stalled_s = 0.0
    # Count polls rather than read the clock, so that a debugger may stop this process between two of them.
    while stalled_s < stall_timeout_s:
        await asyncio.sleep(interval_s)
        try:
            progress = await asyncio.wait_for(worker.call.progress(), stall_timeout_s)
        except WorkerLost as error:
            return error
        except TimeoutError:
            break
        is_stalled = progress is not None and progress == last_progress  # None means that it has no work
        stalled_s = stalled_s + interval_s if is_stalled else 0
        last_progress = progress
    return WorkerLost(f"{worker.name} made no progress for {stall_timeout_s:g} s (trainer.stall_timeout_s).")
