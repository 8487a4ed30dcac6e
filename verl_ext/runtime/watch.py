"""Noticing that a worker is gone."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from verl_ext.core.errors import WorkerLost
from verl_ext.runtime.base import Active, Watched, Worker
from verl_ext.system.concurrency import first_of

T = TypeVar("T")
_LIMITS_AT_MOST = 20  # a process can also be active in a loop that never ends


async def while_active(
    work: Coroutine[Any, Any, T], workers: Sequence[Active], limit_s: float, usual_s: float = 0
) -> T:
    """Raise TimeoutError once none of the workers has been active for that long. The work may take `usual_s`."""

    async def until_idle() -> None:
        idle_s, interval_s = 0.0, min(5, limit_s / 4)
        while idle_s < limit_s:
            await asyncio.sleep(interval_s)
            looks = [asyncio.wait_for(worker.is_active(), interval_s) for worker in workers]
            idle_s = 0 if True in await asyncio.gather(*looks, return_exceptions=True) else idle_s + interval_s
        raise TimeoutError

    async with asyncio.timeout(_LIMITS_AT_MOST * max(limit_s, usual_s)):
        return await first_of(work, until_idle())


async def until_lost(worker: Worker[Watched], stall_timeout_s: float) -> WorkerLost:
    """Return once the worker has died, or has had work and made no progress for too long."""
    last, stalled_s, interval_s = None, 0.0, min(2, stall_timeout_s / 4)
    while stalled_s < stall_timeout_s:  # not by the clock, which runs on while a debugger holds this process
        await asyncio.sleep(interval_s)
        try:
            progress = await asyncio.wait_for(worker.call.progress(), stall_timeout_s)
        except WorkerLost as loss:
            return loss
        except TimeoutError:
            break
        last, stalled_s = progress, stalled_s + interval_s if progress is not None and progress == last else 0
    return WorkerLost(f"{worker.name} made no progress for {stall_timeout_s:g} s (trainer.stall_timeout_s).")
