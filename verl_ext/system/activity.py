"""Telling a slow worker from a stalled one. A download, a compilation or a long write all count as activity."""

import time
from contextlib import suppress

import psutil

# Both are well above what an idle worker's heartbeats take.
_BUSY_CPU_SHARE = 0.25  # of one core
_BUSY_BYTES = 1 << 20  # read and written between two checks


class WaitCount:
    """Counts the waits of one kind that are under way in this process. Put a `with` block of it around each."""

    def __init__(self) -> None:
        self.count = 0

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1


bounded_waits = WaitCount()
"""Waits with their own deadline, such as for a tool or a reward. During one, the worker is not taken for stalled."""
session_waits = WaitCount()
"""Waits of an episode for one of a limited number of sessions or processes, which other episodes hold."""


class ActivityMonitor:
    """Watches the CPU time and the I/O of this process and its descendants."""

    def __init__(self) -> None:
        self._checked_at = time.monotonic()
        self._usage: dict[int, tuple[float, int]] = {}

    def was_busy(self) -> bool:
        """Return whether they have been busy computing, reading or writing since the previous call."""
        before, self._usage = self._usage, _usage_by_pid()
        now = time.monotonic()
        elapsed_s = now - self._checked_at
        self._checked_at = now
        cpu_seconds = sum(seconds - before.get(pid, (0, 0))[0] for pid, (seconds, _) in self._usage.items())
        io_bytes = sum(count - before.get(pid, (0, 0))[1] for pid, (_, count) in self._usage.items())
        return cpu_seconds > _BUSY_CPU_SHARE * elapsed_s or io_bytes > _BUSY_BYTES


def _usage_by_pid() -> dict[int, tuple[float, int]]:
    """Return each process's CPU seconds so far, and the bytes that it has read and written."""
    usage = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            counters = process.io_counters() if psutil.LINUX else None
            usage[process.pid] = (
                sum(process.cpu_times()[:2]),  # user and system
                counters.read_chars + counters.write_chars if counters else 0,
            )
    return usage
