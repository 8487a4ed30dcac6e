"""SIGTERM and Ctrl-C: the first asks the run to finish its update and save, a second ends it at once."""

import asyncio
import logging
import signal
import threading
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

from verl_ext.errors import Interrupted

T = TypeVar("T")
logger = logging.getLogger(__name__)
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    def __init__(self) -> None:
        self._signal = 0
        self._requested, self.insisted = asyncio.Event(), asyncio.Event()

    @property
    def error(self) -> Interrupted:
        return Interrupted(
            f"Stopped by {signal.Signals(self._signal).name}. The same command resumes the run.", self._signal
        )

    def request(self, number: int) -> None:
        if self._signal:
            self.insisted.set()
        else:
            logger.warning("Finishing the current update and saving. A second signal stops at once.")
        self._signal = number
        self._requested.set()

    async def unless_requested(self, work: Awaitable[T]) -> T:
        """Await work that can be thrown away."""
        task, waiting = asyncio.ensure_future(work), asyncio.ensure_future(self._requested.wait())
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


class Signals:
    """Passes signals to a running event loop's `StopRequest`; at any other time they raise."""

    def __init__(self) -> None:
        self.target: tuple[asyncio.AbstractEventLoop, StopRequest] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._receive) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self.target:
            raise Interrupted(f"Stopped by {signal.Signals(number).name}.", number)
        loop, stop = self.target
        loop.call_soon_threadsafe(stop.request, number)
