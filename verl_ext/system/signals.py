"""The signals that ask a job to stop. Schedulers send them to every process, but only the driver may act on them."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from verl_ext.core.errors import Interrupted

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_ECHO_S = 1.0
"""A repeat within this time is the same signal, passed on by a wrapper such as `timeout` or `uv run`."""


class _Stop(KeyboardInterrupt):
    """Libraries let it through, where they would wrap or swallow an error.

    If its base class passes through an `exec`, as in an import, Python ends by SIGINT even after it was handled.
    """


class Signals:
    """What this process has received. Without a `listener`, a signal raises in the main thread as Ctrl-C does."""

    def __init__(self) -> None:
        self.first: int | None = None
        self.listener: Callable[[int, bool], object] | None = None
        """Gets the signal, and whether it was sent again to insist."""
        self._first_seen: dict[int, float] = {}
        self._insisted = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        insists = time.monotonic() - self._first_seen.setdefault(number, time.monotonic()) >= _ECHO_S
        is_first, self.first = self.first is None, self.first or number
        if self.listener and not self._insisted:  # after that, its event loop is stuck in someone's code
            self._insisted = insists
            self.listener(number, insists)
        elif is_first or insists:
            raise _Stop


@contextmanager
def stopping_on_signals() -> Iterator[Signals]:
    """End the block with `Interrupted` if a signal arrives. Blocks may nest."""
    if threading.current_thread() is not threading.main_thread():
        yield Signals()
        return
    outer = signal.getsignal(signal.SIGTERM)
    signals = outer if isinstance(outer, Signals) else Signals()
    # `nohup` ignores SIGHUP, and a program that calls us may have its own use for the others.
    free = [number for number in STOPPING if signal.getsignal(number) == signal.SIG_DFL]
    before = {number: signal.signal(number, signals) for number in {signal.SIGINT, signal.SIGTERM, *free}}
    try:
        yield signals
    except BaseException as error:
        if signals.first is None or not _stems_from_interrupt(error):
            raise
        raise Interrupted(f"Stopped by {signal.Signals(signals.first).name}.", signals.first) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stems_from_interrupt(error: BaseException | None) -> bool:
    """An interrupt inside a C extension or a class definition comes out as some other error."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _stems_from_interrupt(error.__context__))


def block_signals() -> set[int | signal.Signals]:
    """Block them in this thread. Its threads and processes inherit that, whatever handlers they then install."""
    return signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)


@contextmanager
def signals_blocked() -> Iterator[None]:
    before = block_signals()
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def disregard_signals() -> None:
    """For a process that runs users' code. Unlike a block, this leaves the processes that it starts stoppable."""

    def handle_all(handler: Callable[..., None] | signal.Handlers) -> None:
        for number in STOPPING:
            signal.signal(number, handler)

    handle_all(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: handle_all(signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
