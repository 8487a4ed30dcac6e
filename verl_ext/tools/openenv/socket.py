"""One WebSocket to an OpenEnv server, which is one instance of its environment.

A task reads the socket all the time, since the server drops a client that does not answer its pings. That would
otherwise happen while the model writes a long turn.
"""

import asyncio
import json
from contextlib import suppress
from typing import Any

import aiohttp

from verl_ext.core.outages import Failure
from verl_ext.tools.base import lasting_failure
from verl_ext.tools.http import client_session, request_failure, requesting

_CLOSE_S = 5.0
_MAX_MESSAGE_BYTES = 64 << 20
_GOING_DOWN = aiohttp.WSCloseCode.GOING_AWAY, aiohttp.WSCloseCode.SERVICE_RESTART, aiohttp.WSCloseCode.TRY_AGAIN_LATER


class ServerError(Exception):
    """The server's reply of the type `error`. `details` has its `code`, its `message` and any other fields."""

    def __init__(self, details: dict[str, Any]) -> None:
        super().__init__(str(details.get("message")))
        self.details, self.code = details, details.get("code")


class EnvironmentSocket:
    """Sends one message at a time, and waits for its reply."""

    _socket: aiohttp.ClientWebSocketResponse

    def __init__(self, url: str, who: str, timeout_s: float) -> None:
        self._url, self._who, self._timeout_s = url, who, timeout_s
        self._http = client_session(url)
        self._reader: asyncio.Task[None] | None = None
        self._replies: asyncio.Queue[aiohttp.WSMessage] = asyncio.Queue()

    async def open(self) -> None:
        """Connect, and wait until the server has made the environment. Raises `ServerError` if it is full."""
        async with requesting(self._who, self._timeout_s):
            self._socket = await self._http.ws_connect(f"{self._url}/ws", max_msg_size=_MAX_MESSAGE_BYTES)
        self._reader = asyncio.create_task(self._read())
        try:
            await self.request("ping")  # The protocol has no such type, so the environment is not touched.
        except ServerError as error:
            if error.code != "UNKNOWN_TYPE":
                raise

    async def request(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the data of the reply. Raises `ServerError` if the reply is an error, and `Failure` if none comes."""
        async with requesting(self._who, self._timeout_s):
            with suppress(ConnectionError):  # A server that hangs up has said why, which the queue then has.
                await self._socket.send_json({"type": kind, "data": data or {}})
            message = await self._replies.get()
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise self._closed(message)
        try:
            reply = json.loads(message.data)
            is_error, content = reply["type"] == "error", dict(reply["data"])
        except (ValueError, KeyError, TypeError):
            raise lasting_failure(f"{self._who} sent {message.data!r:.200}, which is not in its protocol.") from None
        if is_error:
            raise ServerError(content)
        return content

    async def close(self) -> None:
        """End the session. The server hangs up only once its place is free, so wait for that."""
        try:
            if self._reader:
                with suppress(OSError):  # This includes `TimeoutError`.
                    async with asyncio.timeout(_CLOSE_S):
                        await self._socket.send_json({"type": "close"})
                        await self._reader
                self._reader.cancel()
        finally:
            await self._http.close()

    async def _read(self) -> None:
        while True:
            self._replies.put_nowait(message := await self._socket.receive())
            if message.type is not aiohttp.WSMsgType.TEXT:
                return

    def _closed(self, message: aiohttp.WSMessage) -> Failure:
        """Explain the end of the connection. An action can cause an orderly end or a huge message, but no outage."""
        is_orderly = message.type is aiohttp.WSMsgType.CLOSE and message.data not in _GOING_DOWN
        if is_orderly or isinstance(message.data, aiohttp.WebSocketError):
            return Failure(f"{self._who} ended the session: {message.data}", retryable=True)
        return request_failure(self._who, ConnectionError("the connection was lost"))
