"""Telling a failure of the infrastructure from an error that the model should hear of."""

import errno
import socket
from dataclasses import dataclass

_OUT_OF_SOMETHING = {errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EIO}
_STATUS = "status", "status_code"
_UNREACHABLE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}


@dataclass
class Failure(Exception):
    """Something outside the policy went wrong, so the episode says nothing about the policy."""

    message: str
    may_pass: bool
    """Whether playing the episode again could help."""
    by_chance: bool = True
    """Whether another run might not meet it."""

    def __reduce__(self) -> tuple[type, tuple[str, bool, bool]]:
        return Failure, (self.message, self.may_pass, self.by_chance)


def is_outage(error: BaseException | None) -> bool:
    """HTTP clients wrap the system's errors in their own, so the causes count too."""
    seen = list[BaseException]()
    while error and error not in seen:
        statuses = [getattr(own, name, None) for own in (error, getattr(error, "response", None)) for name in _STATUS]
        if (
            isinstance(error, ConnectionError | TimeoutError | MemoryError | socket.gaierror)
            or (isinstance(error, OSError) and error.errno in _OUT_OF_SOMETHING | _UNREACHABLE)
            or any(isinstance(status, int) and (status == 429 or 500 <= status < 600) for status in statuses)
        ):
            return True
        seen.append(error)
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return False


def pause_before(attempt: int) -> float:
    """In seconds, for attempt 1 and later ones."""
    return min(0.25 * 2**attempt, 30.0)
