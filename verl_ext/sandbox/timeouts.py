"""Counting the programs that were stopped at their time limit. On a faster machine, they might have ended."""

_count = 0


def note_timeout() -> None:
    global _count
    _count += 1


class TimeoutWatch:
    """Tells whether any sandbox of this process has stopped a program at its time limit since this was made.

    Where several answers are scored at once, each sees the others' timeouts too. That errs on the safe side.
    """

    def __init__(self) -> None:
        self._count_before = _count

    @property
    def saw_timeout(self) -> bool:
        return _count != self._count_before
