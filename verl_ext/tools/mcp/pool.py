"""Connections to a server that keeps no state, which the episodes of a rollout worker take turns to use."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from verl_ext.core.outages import Failure

if TYPE_CHECKING:
    from verl_ext.tools.mcp.connection import McpConnection


class ConnectionPool:
    """Lends each call a connection for itself, so that a call which hangs or kills its server harms no other.

    A call that finds none idle waits for one to be returned or opened, whichever is first. Only one is being opened
    at a time, so quick tools get by with few servers, and slow ones get as many as there are calls at once.
    """

    def __init__(self, connect: "Callable[[], Awaitable[McpConnection]]") -> None:
        self._connect = connect
        self._idle: list[McpConnection] = []
        self._opening: asyncio.Task[Failure | None] | None = None
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def borrowed(self) -> "AsyncIterator[McpConnection]":
        connection = await self._take()
        try:
            yield connection
        finally:
            if connection.is_usable:
                self._idle.append(connection)
                self._changed.set()
            else:
                await connection.close()

    async def close(self) -> None:
        if self._opening:
            self._opening.cancel()
            await asyncio.wait([self._opening])
        await asyncio.gather(*(connection.close() for connection in self._idle))

    async def _take(self) -> "McpConnection":
        while not self._idle:
            if not self._opening or self._opening.done():
                self._opening = asyncio.create_task(self._open_another())
            opening = self._opening
            self._changed.clear()
            await self._changed.wait()
            if not self._idle and opening.done() and (failure := opening.result()):
                raise replace(failure)  # a copy for each of the waiting calls
        return self._idle.pop()

    async def _open_another(self) -> Failure | None:
        try:
            self._idle.append(await self._connect())
        except Failure as failure:
            return failure
        finally:
            self._changed.set()
        return None
