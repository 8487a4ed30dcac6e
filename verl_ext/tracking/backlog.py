"""Writes to the run folder that wait in memory while its disk is full."""

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from verl_ext.system.durable import write_atomically

MAX_CHARACTERS = 2**29
"""The most text that may wait as whole files, besides the newest. Beyond that, the largest files are dropped."""


class Backlog:
    """A queue of writes. Each stays queued until a `flush` has carried it out."""

    def __init__(self) -> None:
        self._changes: deque[Callable[[], None]] = deque()
        self._files: dict[Path, str | bytes] = {}
        self._lock = threading.Lock()  # loggers and the report write warnings from other threads
        self.dropped_files: list[Path] = []

    def add_change(self, change: Callable[[], None]) -> None:
        """Queue a change to a file. Changes are made in order, and one that fails must leave its file as it was."""
        self._changes.append(change)

    def add_file(self, path: Path, text: str | bytes) -> None:
        """Queue the whole content of a file, in place of any content that already waits for that path."""
        with self._lock:
            self._files[path] = text
            while len(self._files) > 1 and sum(map(len, self._files.values())) - len(text) > MAX_CHARACTERS:
                largest = max(self._files, key=lambda waiting: len(self._files[waiting]))
                self.dropped_files.append(largest)
                del self._files[largest]

    def flush(self) -> None:
        """Carry out the queued writes. At the first that fails, raise `OSError` and keep the rest."""
        with self._lock:
            while self._changes:
                self._changes[0]()
                self._changes.popleft()
            for path, text in list(self._files.items()):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, text)
                del self._files[path]
