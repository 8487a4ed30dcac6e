"""A signal asks the run to finish its update and save. Sent again, it ends the run at once."""

import asyncio
import logging
import signal
from collections.abc import Awaitable
from typing import TypeVar

from verl_ext.core.errors import Interrupted

T = TypeVar("T")
logger = logging.getLogger(__name__)


class StopRequest:
    def __init__(self) -> None:
        self._signal = 0
        self.requested, self.insisted = asyncio.Event(), asyncio.Event()
        self.training = False
        """Whether there is anything to save."""

    @property
    def error(self) -> Interrupted:
        resumes = " The same command resumes the run." if self.training else ""
        return Interrupted(f"Stopped by {signal.Signals(self._signal).name}.{resumes}", self._signal)

    def request(self, number: int, insists: bool = False) -> None:
        if self.training and not self._signal:
            logger.warning("Finishing the current update and saving. Send the signal again to stop at once.")
        self._signal = self._signal or number
        self.requested.set()
        if insists:
            self.insisted.set()

    async def unless_requested(self, work: Awaitable[T]) -> T:
        """Await work that can be thrown away."""
        task, waiting = asyncio.ensure_future(work), asyncio.ensure_future(self.requested.wait())
        try:
            if not self._signal:
                await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
                if task.done():
                    return task.result()
        finally:
            waiting.cancel()
            task.cancel()
        await asyncio.wait([task])
        raise self.error
