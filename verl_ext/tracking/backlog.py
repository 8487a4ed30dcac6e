"""Writes to the run folder, which wait in memory while its disk is full."""

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from verl_ext.system.durable import write_atomically

MOST_CHARACTERS = 2**29
"""Of whole files that wait. Beyond it the largest are given up, which are dumps of answers."""


class Backlog:
    def __init__(self) -> None:
        self._changes: deque[Callable[[], None]] = deque()
        self._files: dict[Path, str] = {}
        self._lock = threading.Lock()  # loggers and the report warn from their own threads
        self.given_up: list[Path] = []

    def add_change(self, change: Callable[[], None]) -> None:
        """Changes are made in order. One that fails must leave its file as it was."""
        self._changes.append(change)

    def add_file(self, path: Path, text: str) -> None:
        with self._lock:
            self._files[path] = text
            while len(self._files) > 1 and sum(map(len, self._files.values())) - len(text) > MOST_CHARACTERS:
                self.given_up.append(max(self._files, key=lambda path: len(self._files[path])))
                del self._files[self.given_up[-1]]

    def flush(self) -> None:
        """Write what waits, or raise `OSError` and keep the rest."""
        with self._lock:
            while self._changes:
                self._changes[0]()
                self._changes.popleft()
            for path, text in list(self._files.items()):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, text)
                del self._files[path]
