"""Ending the processes that a job leaves behind, even those that detached themselves."""

import ctypes
import os
import sys
from contextlib import suppress

import psutil

from verl_ext.system import janitor

_PR_SET_CHILD_SUBREAPER = 36
_LEFT_NOTHING = 99
"""The exit status of a job that has no child processes."""


def adopt_orphans() -> None:
    """Descendants whose parent ends become this process's children, where they would otherwise be lost to it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def exit_status_of_job() -> int:
    """It spares the parent a search through all processes after most jobs."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return _LEFT_NOTHING
    return 0


class Jobs:
    """The forks of this process. Any other child that appears is the orphan of one that ended, and is killed."""

    def __init__(self) -> None:
        self._spared = {child.pid for child in psutil.Process().children(recursive=True)}

    def add(self, pid: int) -> None:
        self._spared.add(pid)

    def reap(self) -> None:
        may_have_orphans = False
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._spared.discard(ended[0])
                may_have_orphans |= os.waitstatus_to_exitcode(ended[1]) != _LEFT_NOTHING
        if may_have_orphans:
            orphans = [child for child in psutil.Process().children() if child.pid not in self._spared]
            janitor.end(janitor.with_descendants(orphans))


def end_descendants() -> None:
    janitor.end(psutil.Process().children(recursive=True))
