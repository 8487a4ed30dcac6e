"""Pickled requests and replies between two of our processes, over a socket pair.

On the wire, a message is its length in 8 bytes, followed by its pickle. The sender of a request waits for the reply
with the same number, or for the end of the connection. Replies may come in any order.
"""

import asyncio
import itertools
import pickle
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple, cast

_LENGTH = struct.Struct("!Q")


class Request(NamedTuple):
    """A message from the other end, with the number that its reply must carry."""

    number: int
    content: Any


class _Reply(NamedTuple):
    number: int
    content: Any


class Connection(asyncio.Protocol):
    """One end of a socket on which both ends may send requests, and many may be under way at once.

    Nothing here blocks, so a process that hangs and stops reading cannot hold up the event loop at the other end.
    """

    def __init__(self) -> None:
        self.on_request: Callable[[Request], object] = lambda request: None
        """Called with each request from the other end. It answers through `reply`."""
        self.ended = asyncio.Event()
        """Set once nothing more can arrive, because the other end has hung up or died, or this end was closed."""
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._received = bytearray()
        self._awaited_replies: dict[int, asyncio.Future[Any]] = {}
        self._replying: set[asyncio.Future[Any]] = set()
        self._has_hung_up = False

    @classmethod
    async def open(cls, channel: socket.socket, on_request: Callable[[Request], object] | None = None) -> "Connection":
        """Take over a connected socket."""
        connection = cls()
        connection.on_request = on_request or connection.on_request
        await asyncio.get_running_loop().create_connection(lambda: connection, sock=channel)
        return connection

    def request(self, content: Any) -> asyncio.Future[Any]:
        """Send a request now, and return the future of its reply. That fails with `EOFError` if the connection ends."""
        number, reply = next(self._numbers), self._loop.create_future()
        if self.ended.is_set():
            reply.set_exception(EOFError())
        else:
            self._send(Request(number, content))
            self._awaited_replies[number] = reply
        return reply

    def notify(self, content: Any) -> None:
        """Send a request that needs no reply."""
        self._send(Request(next(self._numbers), content))

    def reply(self, request: Request, work: Awaitable[Any]) -> None:
        """Await `work` in the background, and send its result as the reply to `request`."""

        def send_result(task: asyncio.Future[Any]) -> None:
            self._replying.discard(task)
            if not task.cancelled():
                self._send(_Reply(request.number, task.result()))

        self._replying.add(task := asyncio.ensure_future(work, loop=self._loop))
        task.add_done_callback(send_result)

    def hang_up(self) -> None:
        """Tell the other end that nothing more will be sent. It may still finish its work before it closes."""
        self._has_hung_up = True
        for task in self._replying:
            task.cancel()
        with suppress(OSError):  # the other end has died
            self._transport.write_eof()

    def close(self) -> None:
        self._transport.abort()
        self.connection_lost(None)

    def _send(self, message: Request | _Reply) -> None:
        if not self._has_hung_up and not self._transport.is_closing():
            self._transport.write(_encode(message))

    # asyncio calls the methods below.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        while len(self._received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                return
            message = pickle.loads(self._received[_LENGTH.size : end])
            del self._received[:end]
            if isinstance(message, Request):
                self.on_request(message)
            elif (reply := self._awaited_replies.pop(message.number, None)) and not reply.cancelled():
                reply.set_result(message.content)

    def eof_received(self) -> bool:
        self.connection_lost(None)
        return True  # Our end stays open until `close`, which is how the other end learns that we have finished.

    def connection_lost(self, error: Exception | None) -> None:
        while self._awaited_replies:
            _, reply = self._awaited_replies.popitem()
            if not reply.cancelled():
                reply.set_exception(EOFError())
        self.ended.set()


def reply_blocking(channel: socket.socket, answer: Callable[[Any], Any]) -> None:
    """Wait for one request and reply with `answer(content)`, in a process that has no event loop yet.

    The other end must wait for the reply before it sends anything else.
    """
    with channel.makefile("rb") as incoming:
        if not (header := incoming.read(_LENGTH.size)):
            raise EOFError
        request = pickle.loads(incoming.read(_LENGTH.unpack(header)[0]))
    channel.sendall(_encode(_Reply(request.number, answer(request.content))))


def _encode(message: Request | _Reply) -> bytes:
    body = pickle.dumps(message)
    return _LENGTH.pack(len(body)) + body
