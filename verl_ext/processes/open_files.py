"""Keeping the files that users' code holds open intact, in processes that are forked or killed."""

import bz2
import fcntl
import gc
import gzip
import io
import lzma
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

_REOPENING_FLAGS = os.O_ACCMODE | os.O_APPEND
_COMPRESSING = gzip.GzipFile, bz2.BZ2File, lzma.LZMAFile


def open_descriptors() -> dict[int, os.stat_result]:
    """Return the status of each file descriptor that this process has open."""
    found = {}
    for entry in Path("/dev/fd").iterdir():
        with suppress(OSError):  # the listing's own descriptor is closed by now
            found[int(entry.name)] = os.fstat(int(entry.name))
    return found


def opened_since(before: dict[int, os.stat_result]) -> dict[int, os.stat_result]:
    """Return the open descriptors that are new since `before`, or now stand for another file."""
    return {
        number: status
        for number, status in open_descriptors().items()
        if number not in before or not os.path.samestat(status, before[number])
    }


def find_instances(kind: type) -> list[Any]:
    """Return all objects of a class in this process, except those that `gc.freeze` has hidden.

    It compares types, because `isinstance` would make lazy proxy objects load what they stand for.
    """
    everything = gc.get_objects()
    kinds = {candidate for candidate in set(map(type, everything)) if issubclass(candidate, kind)}
    return [candidate for candidate in everything if type(candidate) in kinds]


class OutputFiles:
    """Tracks the files that this process opens for writing from now on, such as a log that a reward keeps."""

    def __init__(self) -> None:
        self._before = open_descriptors()
        self._known: set[tuple[int, int]] = set()
        """The descriptor and inode of each file that was open at the last flush."""
        self._files: WeakSet[Any] = WeakSet()

    @property
    def compressed(self) -> list[str]:
        """The names of the tracked files that are compressed as they are written."""
        files = [file for file in self._files if isinstance(file, _COMPRESSING) and not file.closed]
        return [getattr(file, "name", "a file") for file in files]

    def flush(self) -> None:
        """Write out the files' buffers, which a kill would lose and a fork would write a second time."""
        opened = {
            (number, status.st_ino)
            for number, status in opened_since(self._before).items()
            if stat.S_ISREG(status.st_mode)
        }
        # Python's file objects can be found only by searching all objects, so search only after a file was opened.
        if new_descriptors := {number for number, _ in opened - self._known}:
            for file in find_instances(io.IOBase):
                with suppress(AttributeError, OSError, ValueError):  # it is closed, or lives in memory
                    if file.fileno() in new_descriptors and file.writable():
                        self._files.add(file)
        self._known = opened
        for file in self._files:
            with suppress(OSError, ValueError):
                file.flush()

    def make_appending(self) -> list[str]:
        """Put the logs among the files in append mode, so that processes do not overwrite each other's lines.

        A log is a file that is write-only or still empty. Returns their paths.
        """
        self.flush()
        raw = [file for file in self._files if isinstance(file, io.FileIO) and not file.closed]
        logs = [file for file in raw if not file.readable() or not os.fstat(file.fileno()).st_size]
        for file in logs:
            fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)
        return [os.path.realpath(file.name) for file in logs if not isinstance(file.name, int)]


def detach_from_parent(inherited: dict[int, os.stat_result]) -> None:
    """Stop a new fork from sharing file positions and network connections with its parent and the other forks.

    Each file is opened again at the same position. Each connection is replaced by a closed one, so that a client
    library's connection pool opens another.
    """
    for number, status in inherited.items():
        with suppress(OSError):
            if stat.S_ISREG(status.st_mode):
                copy = os.open(f"/proc/self/fd/{number}", fcntl.fcntl(number, fcntl.F_GETFL) & _REOPENING_FLAGS)
                os.lseek(copy, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            elif stat.S_ISSOCK(status.st_mode) and _is_connected_to_network(number):
                ours, other_end = socket.socketpair()
                other_end.close()
                copy = ours.detach()
            else:
                continue
            os.dup2(copy, number, os.get_inheritable(number))
            os.close(copy)


def _is_connected_to_network(number: int) -> bool:
    """Return whether the socket has a peer on the network. Raises `OSError` for a listening socket."""
    with socket.socket(fileno=os.dup(number)) as connection:
        return connection.family != socket.AF_UNIX and bool(connection.getpeername())
