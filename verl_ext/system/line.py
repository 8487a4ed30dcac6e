"""Requests and their answers over one socket, in both directions and several at a time."""

import asyncio
import itertools
from collections.abc import Awaitable
from typing import Any, NamedTuple

from verl_ext.system.child import frame, receive


class Request(NamedTuple):
    number: int
    content: Any


class Line:
    """Answers arrive only while somebody waits in `next_request`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._numbers = reader, writer, itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._has_hung_up = False
        self._answering: set[asyncio.Future[Any]] = set()

    async def ask(self, content: Any) -> Any:
        """Raise `EOFError` if the other end has gone."""
        if self._reader.at_eof() or self._writer.is_closing():
            raise EOFError
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.get_running_loop().create_future()
        try:
            self._writer.write(frame(Request(number, content)))
            return await answer
        finally:
            del self._asked[number]

    async def next_request(self) -> Request | None:
        """None once the other end has gone."""
        try:
            while not isinstance(message := await receive(self._reader), Request):
                if (answer := self._asked.get(message[0])) and not answer.done():
                    answer.set_result(message[1])
            return message
        except (EOFError, OSError):
            for answer in self._asked.values():
                if not answer.done():
                    answer.set_exception(EOFError())
            return None

    def answer(self, request: Request, work: Awaitable[Any], loop: asyncio.AbstractEventLoop) -> None:
        def reply(task: asyncio.Future[Any]) -> None:
            self._answering.discard(task)
            if not task.cancelled() and not self._has_hung_up:
                self._writer.write(frame((request.number, task.result())))

        self._answering.add(task := asyncio.ensure_future(work, loop=loop))
        task.add_done_callback(reply)

    def hang_up(self) -> None:
        """Send no more. The other end notices, and may still finish."""
        self._has_hung_up = True
        for task in self._answering:
            task.cancel()
        if not self._writer.is_closing():
            self._writer.write_eof()

    def close(self) -> None:
        self._writer.transport.abort()
