"""Telling a process that is slow from one that waits: downloading, compiling and writing all show here."""

import time
from contextlib import suppress

import psutil

_BUSY_SHARE, _BUSY_BYTES = 0.25, 1 << 20  # well above what an idle worker's heartbeats take


class BoundedWaits:
    """Counts this process's waits that have a deadline of their own, as for a tool. They are no stall, however long."""

    def __init__(self) -> None:
        self.count = 0

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1


bounded_waits = BoundedWaits()


class Activity:
    """Of this process and its descendants."""

    def __init__(self) -> None:
        self._looked, self._seen = time.monotonic(), dict[int, tuple[float, int]]()

    def since_last_look(self) -> bool:
        before, self._seen, now = self._seen, _usage(), time.monotonic()
        elapsed, self._looked = now - self._looked, now
        seconds = sum(own - before.get(pid, (0, 0))[0] for pid, (own, _) in self._seen.items())
        moved = sum(own - before.get(pid, (0, 0))[1] for pid, (_, own) in self._seen.items())
        return seconds > _BUSY_SHARE * elapsed or moved > _BUSY_BYTES


def _usage() -> dict[int, tuple[float, int]]:
    usage = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            counters = process.io_counters() if psutil.LINUX else None
            usage[process.pid] = (
                sum(process.cpu_times()[:2]),
                counters.read_chars + counters.write_chars if counters else 0,
            )
    return usage
