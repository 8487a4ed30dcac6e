"""Keeping a run going: each wait is bounded and reported, and all workers restart if a stateful one is lost."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from verl_ext.config.settings import TrainerSettings
from verl_ext.core.errors import Interrupted, RunError, WorkerFailed, WorkerLost
from verl_ext.run.stop import StopRequest
from verl_ext.runtime.base import Runtime
from verl_ext.runtime.watch import while_active
from verl_ext.runtime.workers import Workers
from verl_ext.system.concurrency import first_of

T = TypeVar("T")
logger = logging.getLogger(__name__)
_REPORT_EVERY_S = 60


class Supervisor:
    """Runs work on a set of workers, watches them, and starts the work again on new workers if one is lost."""

    def __init__(self, settings: TrainerSettings, stop: StopRequest) -> None:
        self._settings = settings
        self.stop = stop
        self._furthest_step = 0

    async def supervise(
        self,
        new_runtime: Callable[[], Runtime],
        work: Callable[[Workers], Awaitable[T]],
        before_restart: Callable[[str], None] | None,
    ) -> T:
        """Run `work`, and run it again on new workers each time that those are lost, up to the limit on restarts.

        `before_restart` is called with the reason. If it is None, there are no restarts.
        """
        limit = self._settings.max_restarts if before_restart else 0
        restarts = 0  # since the run last reached a new step
        while True:
            workers = Workers(new_runtime())
            furthest_before = self._furthest_step
            try:
                await self.while_starting(workers.start(), "the workers to start")
                return await work(workers)
            except Exception as error:
                worker_lost = await _lost_worker_behind(error, workers)
            finally:
                await workers.close()
            if self.stop.requested.is_set():
                raise Interrupted(f"{worker_lost} {self.stop.error}", self.stop.signal)
            restarts = 1 if self._furthest_step > furthest_before else restarts + 1
            if not before_restart or restarts > limit:
                raise RunError(
                    f"{worker_lost} Giving up after {limit} restart(s) with no new step (trainer.max_restarts). "
                    "The same command resumes the run."
                )
            before_restart(f"{worker_lost} Restart {restarts} of {limit}")

    def note_step(self, step: int) -> None:
        """Record the step that was reached. Getting further than before resets the count of restarts."""
        self._furthest_step = max(self._furthest_step, step)

    async def unless_forced(self, work: Coroutine[Any, Any, None]) -> None:
        """Await `work`, unless a repeated signal forces a stop."""
        await first_of(work, self.stop.forced.wait())

    async def while_starting(self, work: Coroutine[Any, Any, T], what: str, workers: Workers | None = None) -> T:
        """Await a stage of start-up under a timeout, which restarts while `workers` are active, as in a download."""
        limit = self._settings.start_timeout_s
        active = workers.activity_sources if workers else []
        try:
            return await self.stop.unless_requested(
                first_of(while_active(work, active, limit), _report_waits(lambda: what))
            )
        except TimeoutError:
            raise RunError(
                f"Waited for {what}, with no progress in {limit:g} s. If that is to be expected, raise "
                "trainer.stall_timeout_s."
            ) from None

    async def watching(self, workers: Workers, work: Coroutine[Any, Any, T], activity: Callable[[], str]) -> T:
        """Await `work` while watching for lost workers and a forced stop. `activity` names what is being waited for.

        Whichever ends first cancels the others, and all but `work` can end only by raising.
        """

        async def watch_engines_and_signals() -> None:
            # After a stop request the engines are no longer watched, because the last save does not need them.
            await first_of(workers.replicas.watch(), self.stop.requested.wait())
            await self.stop.forced.wait()
            raise self.stop.error

        return await first_of(work, workers.watch(), watch_engines_and_signals(), _report_waits(activity))


async def _lost_worker_behind(error: Exception, workers: Workers) -> WorkerLost:
    """Return the `WorkerLost` that caused an error. If there is none, raise the error: a restart would repeat it."""
    if isinstance(error, RunError) and not isinstance(error, WorkerLost):
        raise error
    if isinstance(error, WorkerLost) and not isinstance(error, WorkerFailed):
        return error
    # The error is a worker's exception or the driver's. Either may only be the effect of another worker's death.
    if worker_lost := await workers.find_dead_worker():
        return worker_lost
    raise error


async def _report_waits(describe: Callable[[], str]) -> None:
    """Log what the run is waiting for, once a minute for as long as that stays the same.

    Details in parentheses may change meanwhile, as in "sampling after step 3 (5 of 8 groups kept ...)".
    """
    subject = ""
    since = time.monotonic()
    reported = 0
    while True:
        await asyncio.sleep(1)
        description = describe()
        without_details = description.partition(" (")[0]
        if without_details != subject:
            subject = without_details
            since = time.monotonic()
            reported = 0
        elif (waited := time.monotonic() - since) >= _REPORT_EVERY_S * (reported + 1):
            reported += 1
            logger.info("Waiting %d s so far for %s.", waited, description)
