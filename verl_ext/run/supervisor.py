"""Keeping a run going: bounded and reported waits, and new workers when those that hold state are lost."""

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
    def __init__(self, settings: TrainerSettings, stop: StopRequest) -> None:
        self._settings, self.stop, self._furthest_step = settings, stop, 0

    async def supervise(
        self,
        new_runtime: Callable[[], Runtime],
        work: Callable[[Workers], Awaitable[T]],
        before_restart: Callable[[str], None] | None,
    ) -> T:
        """Do the work, and again on new workers if those are lost. `before_restart` is told what happened."""
        limit, restarts = self._settings.max_restarts if before_restart else 0, 0
        while True:
            workers, furthest_step = Workers(new_runtime()), self._furthest_step
            try:
                await self.while_starting(workers.start(), "the workers to start")
                return await work(workers)
            except Exception as error:
                loss = await _loss_behind(error, workers)
            finally:
                await workers.close()
            if self.stop.requested.is_set():
                raise Interrupted(f"{loss} {self.stop.error}", self.stop.signal)
            restarts = 1 if self._furthest_step > furthest_step else restarts + 1
            if not before_restart or restarts > limit:
                raise RunError(
                    f"{loss} Giving up after {limit} restart(s) with no new step (trainer.max_restarts). "
                    "The same command resumes the run."
                )
            before_restart(f"{loss} Restart {restarts} of {limit}")

    def note_step(self, step: int) -> None:
        """A run that has got further than ever before has overcome the earlier losses, and they no longer count."""
        self._furthest_step = max(self._furthest_step, step)

    async def unless_insisted(self, work: Coroutine[Any, Any, None]) -> None:
        await first_of(work, self.stop.insisted.wait())

    async def while_starting(self, work: Coroutine[Any, Any, T], what: str, workers: Workers | None = None) -> T:
        """While `workers` are active, as in a download, the limit starts anew."""
        limit, active = self._settings.start_timeout_s, workers.computing if workers else []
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
        async def until_insisted() -> None:
            await first_of(workers.replicas.watch(), self.stop.requested.wait())  # a last save needs no engines
            await self.stop.insisted.wait()
            raise self.stop.error

        return await first_of(work, workers.watch(), until_insisted(), _report_waits(activity))


async def _loss_behind(error: Exception, workers: Workers) -> WorkerLost:
    """Return the loss that explains an error, or raise the error if a restart would only repeat it."""
    if isinstance(error, RunError) and not isinstance(error, WorkerLost):
        raise error
    if isinstance(error, WorkerLost) and not isinstance(error, WorkerFailed):
        return error
    if loss := await workers.first_loss():
        return loss
    raise error


async def _report_waits(describe: Callable[[], str]) -> None:
    """Name what the run waits for, whenever that has been the same thing for a while."""
    subject, since, reported = "", time.monotonic(), 0
    while True:
        await asyncio.sleep(1)
        description = describe()
        if description.partition(" (")[0] != subject:
            subject, since, reported = description.partition(" (")[0], time.monotonic(), 0
        elif (waited := time.monotonic() - since) >= _REPORT_EVERY_S * (reported + 1):
            reported += 1
            logger.info("Waiting %d s so far for %s.", waited, description)
