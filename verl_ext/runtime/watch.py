"""Noticing that a worker is gone."""

import asyncio

from verl_ext.core.errors import WorkerLost
from verl_ext.runtime.base import Watched, Worker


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
