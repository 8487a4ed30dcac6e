"""Detecting a worker that has died or stalled."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from verl_ext.core.errors import WorkerLost
from verl_ext.runtime.base import Active, Watched, Worker
from verl_ext.system.concurrency import first_of

T = TypeVar("T")
# A process can be active in an endless loop, so the total wait is capped at this many times the idle limit.
_MAX_TOTAL_FACTOR = 20


async def while_active(
    work: Coroutine[Any, Any, T], workers: Sequence[Active], limit_s: float, usual_s: float = 0
) -> T:
    """Await `work`, and raise `TimeoutError` once all the workers have been idle for `limit_s`.

    `usual_s` is how long the work may normally take. If it exceeds `limit_s`, it sets the cap on the total wait.
    """

    async def until_idle() -> None:
        idle_s, interval_s = 0.0, min(5, limit_s / 4)
        while idle_s < limit_s:
            await asyncio.sleep(interval_s)
            polls = [asyncio.wait_for(worker.is_active(), interval_s) for worker in workers]
            idle_s = 0 if True in await asyncio.gather(*polls, return_exceptions=True) else idle_s + interval_s
        raise TimeoutError

    async with asyncio.timeout(_MAX_TOTAL_FACTOR * max(limit_s, usual_s)):
        return await first_of(work, until_idle())


async def until_lost(worker: Worker[Watched], stall_timeout_s: float) -> WorkerLost:
    """Return once the worker has died, or has had work and made no progress for too long."""
    last, stalled_s, interval_s = None, 0.0, min(2, stall_timeout_s / 4)
    # Count polls rather than read the clock, which runs on while a debugger has stopped this process.
    while stalled_s < stall_timeout_s:
        await asyncio.sleep(interval_s)
        try:
            progress = await asyncio.wait_for(worker.call.progress(), stall_timeout_s)
        except WorkerLost as loss:
            return loss
        except TimeoutError:
            break
        last, stalled_s = progress, stalled_s + interval_s if progress is not None and progress == last else 0
    return WorkerLost(f"{worker.name} made no progress for {stall_timeout_s:g} s (trainer.stall_timeout_s).")
