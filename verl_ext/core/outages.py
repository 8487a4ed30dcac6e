"""Telling an outage of a service from a failure that the model's answer may have caused."""

import errno
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from email.utils import parsedate_to_datetime
from typing import Any

MAX_PAUSE_S = 300.0
_MAX_BACKOFF_S = 30.0
_RESOURCE_ERRORS = {errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EIO}
_UNREACHABLE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ETIMEDOUT}
# These are matched by name, since requests, httpx, urllib3 and aiohttp do not derive them from ConnectionError.
_CONNECTION_ERRORS = {
    *("ConnectionError", "ConnectError", "ClientConnectorError", "ServerDisconnectedError", "RemoteProtocolError"),
    *("ConnectTimeout", "ConnectTimeoutError", "ConnectionTimeoutError"),
}


@dataclass
class Failure(Exception):
    """The reason why an episode could not be run to its end."""

    message: str
    retryable: bool
    """True if running the episode again could help."""
    nondeterministic: bool = True
    """True if another run with the same settings might not have this failure."""
    outage: bool = False
    """True if a service was down. Every other failure counts against the model."""
    retry_after_s: float = 0.0
    at_limit: bool = False
    """True if it came after a turn was refused at one of the episode's limits."""

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Failure, astuple(self)  # An exception is otherwise pickled by its `args`, which lack keyword arguments.


def is_outage(error: BaseException) -> bool:
    """Return whether this is a failed connection, or HTTP 408, 429 or 5xx.

    A slow reply is not, since a long answer can cause one.
    """
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_outage, error.exceptions))
    return any(_is_failed_connection(cause) or _has_outage_status(cause) for cause in _causes(error))


def is_transient(error: BaseException) -> bool:
    """Return whether another attempt may succeed, as after an outage, a timeout, or a lack of memory or disk."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_transient, error.exceptions))
    return is_outage(error) or any(
        isinstance(cause, TimeoutError | MemoryError)
        or (isinstance(cause, OSError) and cause.errno in _RESOURCE_ERRORS)
        for cause in _causes(error)
    )


def retry_after(error: BaseException) -> float:
    """Return the seconds that the server asked for in its `Retry-After` header, or 0."""
    for cause in _causes(error):
        for holder in (cause, getattr(cause, "response", None)):
            with suppress(AttributeError, KeyError, TypeError, ValueError):
                text = str(holder.headers["Retry-After"])  # type: ignore[union-attr]
                is_date = text[:1].isalpha()  # "Wed, 21 Oct 2026 07:28:00 GMT", as against "120"
                seconds = parsedate_to_datetime(text).timestamp() - time.time() if is_date else float(text)
                return max(seconds, 0)
    return 0.0


def pause_before(attempt: int, retry_after_s: float = 0.0) -> float:
    """Return the seconds to wait before a retry. They double from 0.5 at attempt 1, unless the server asks for more."""
    backoff_s = min(0.25 * 2**attempt, _MAX_BACKOFF_S)
    return min(max(backoff_s, retry_after_s), MAX_PAUSE_S)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and its chain of causes, since HTTP clients wrap the system's errors in their own."""
    seen = list[BaseException]()
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _is_failed_connection(error: BaseException) -> bool:
    if isinstance(error, BrokenPipeError):  # as when a program that the model wrote does not read its input
        return False
    return (
        isinstance(error, socket.gaierror)
        or (isinstance(error, OSError) and error.errno in _UNREACHABLE)
        or any(kind.__name__ in _CONNECTION_ERRORS for kind in type(error).__mro__)
    )


def _has_outage_status(error: BaseException) -> bool:
    holders = error, getattr(error, "response", None)
    statuses = [getattr(holder, name, None) for holder in holders for name in ("status", "status_code")]
    return any(isinstance(status, int) and (status in (408, 429) or 500 <= status < 600) for status in statuses)
