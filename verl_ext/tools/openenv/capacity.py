"""Keeping within an OpenEnv server's limit on sessions, which it tells only to a client that exceeds it."""

import asyncio


class Capacity:
    """Admits one rollout worker's sessions, in the order in which they ask.

    The limit begins at 1, and grows with each session that the server accepts, up to twice those in use. Once it
    refuses one, the limit is this worker's share of the server's.
    """

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._limit, self._admitted = 1, 0
        self._server_limit: int | None = None
        self._next_in_line = asyncio.Lock()
        self._changed = asyncio.Event()

    @property
    def is_contested(self) -> bool:
        """True if the server has fewer places than there are workers, so that they must take turns."""
        return self._server_limit is not None and self._workers > self._server_limit

    @property
    def is_exceeded(self) -> bool:
        return self._admitted > self._limit

    async def acquire(self) -> None:
        async with self._next_in_line:
            while self._admitted >= self._limit:
                self._changed.clear()
                await self._changed.wait()
            self._admitted += 1

    def release(self) -> None:
        self._admitted -= 1
        self._changed.set()

    def note_accepted(self) -> None:
        if self._server_limit is None:
            self._limit = max(self._limit, min(self._limit + 1, 2 * self._admitted))
            self._changed.set()

    def note_refused(self, server_limit: int) -> None:
        self._server_limit = server_limit
        self._limit = max(server_limit // self._workers, 1)
