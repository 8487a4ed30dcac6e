"""A signal asks the run to finish its update and save. Sent again, it ends the run at once."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

from verl_ext.core.errors import Interrupted
from verl_ext.system.concurrency import run_to_end
from verl_ext.system.signals import stopping_on_signals

T = TypeVar("T")
logger = logging.getLogger(__name__)


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self.requested, self.insisted = asyncio.Event(), asyncio.Event()
        self.training = False
        """Whether there is anything to save."""

    @property
    def error(self) -> Interrupted:
        resumes = " The same command resumes the run." if self.training else ""
        return Interrupted(f"Stopped by {signal.Signals(self.signal).name}.{resumes}", self.signal)

    def request(self, number: int, insists: bool = False) -> None:
        if self.training and not self.signal:
            logger.warning("Finishing the current update and saving. Send the signal again to stop at once.")
        self.signal = self.signal or number
        self.requested.set()
        if insists:
            self.insisted.set()

    async def unless_requested(self, work: Awaitable[T]) -> T:
        """Await work that can be thrown away."""
        task, waiting = asyncio.ensure_future(work), asyncio.ensure_future(self.requested.wait())
        try:
            if not self.signal:
                await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
                if task.done():
                    return task.result()
        finally:
            waiting.cancel()
            task.cancel()
        await asyncio.wait([task])
        raise self.error


def run_until_stopped(work: Callable[[StopRequest], Awaitable[T]]) -> T:
    """Run work in an event loop of its own. Meanwhile, signals reach it as a request."""

    async def main() -> T:
        stop, loop = StopRequest(), asyncio.get_running_loop()
        # Tasks that are cut off by a lost worker fail too; the first error is the one that is reported.
        loop.set_exception_handler(lambda _, context: logger.debug("%s", context))
        signals.listener = lambda number, insists: loop.call_soon_threadsafe(stop.request, number, insists)
        if signals.first:  # Python drops an interrupt that strikes in a destructor
            stop.request(signals.first)
        try:
            return await work(stop)
        finally:
            signals.listener = None

    with stopping_on_signals() as signals:
        return run_to_end(main())
