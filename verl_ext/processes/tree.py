"""Finding and killing a process together with its descendants."""

import ctypes
import logging
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

logger = logging.getLogger(__name__)
_KILL_TIMEOUT_S = 30
_PR_SET_CHILD_SUBREAPER = 36


def is_alive(process: psutil.Process) -> bool:
    """Return whether any thread of the process still runs.

    A process shows as a zombie as soon as its main thread has ended, while others may still hold memory and sockets.
    """
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def with_descendants(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Return the processes, followed by their children, grandchildren and so on."""
    found = list(processes)
    for process in tuple(found):
        with suppress(psutil.Error):
            found += process.children(recursive=True)
    return found


def kill_and_wait(processes: list[psutil.Process]) -> None:
    """Kill the processes and wait until they are dead. They are not reaped, so their parents still get the statuses."""
    for process in processes:
        with suppress(psutil.Error):  # psutil also raises if the id now belongs to another process
            process.kill()
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    while (left := [process.pid for process in processes if is_alive(process)]) and time.monotonic() < deadline:
        time.sleep(0.01)
    if left:
        logger.warning("The processes %s still run %d s after a kill.", left, _KILL_TIMEOUT_S)


def kill_trees(processes: Iterable[psutil.Process]) -> None:
    """Kill the processes and all their descendants, and wait until they are dead."""
    kill_and_wait(with_descendants(processes))


def adopt_orphans() -> None:
    """Make this process the new parent of any descendant whose own parent ends, so that a daemon stays in its tree.

    Only Linux can do this.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
