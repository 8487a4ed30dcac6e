"""One connection to an MCP server, through the `mcp` package's client.

The client must be entered and left by the same task, and cancels that task if its transport fails. So a task of its own
holds it. Each request waits for its reply or for that task's end, whichever comes first. The caller sets the deadline.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import httpx2
from mcp import Client, ConnectionClosedError, MCPError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import CallToolResult, Tool

from verl_ext.core.content import Parts
from verl_ext.core.outages import Failure
from verl_ext.core.text import encodable
from verl_ext.tools.base import ToolResult, tool_error
from verl_ext.tools.http import CONNECT_S, may_use_proxy, request_failure
from verl_ext.tools.mcp.config import ServerEntry, without
from verl_ext.tools.mcp.stdio import StdioServer
from verl_ext.tools.results import parts_of_mcp_blocks

T = TypeVar("T")
_CLOSE_S = 5.0
_ssl_context = cache(httpx2.create_ssl_context)
"""Reading the certificates would take longer than the rest of connecting."""
# The client logs URLs, with any keys in them. Its errors also reach us as exceptions, which are reported redacted.
logging.getLogger("mcp.client").setLevel(logging.CRITICAL)
logging.getLogger("httpx2").setLevel(logging.WARNING)


class McpConnection:
    """A session with a server, and over stdio also the server's process. It takes one request at a time."""

    _client: Client

    def __init__(self, entry: ServerEntry) -> None:
        self._entry = entry
        self._process: StdioServer | None = None
        self._holder: asyncio.Task[Exception | None] | None = None
        self._ready, self._closing = asyncio.Event(), asyncio.Event()
        self._is_idle = False
        self._http_error: httpx2.HTTPStatusError | None = None
        """The status of the last POST, if that was an error. The client does not pass it on."""

    @property
    def is_usable(self) -> bool:
        """True if it is open, and its last request ended with a reply."""
        return self._is_idle and self._holder is not None and not self._holder.done()

    async def open(self) -> None:
        """Connect, or raise a `Failure`. Either way, `close` must follow."""
        if self._entry.transport == "stdio":
            self._process = StdioServer(self._entry)
        self._holder = asyncio.create_task(self._hold())
        await self._request(self._ready.wait())

    async def list_tools(self) -> list[Tool]:
        try:
            page = await self._request(self._client.list_tools())
            tools = list(page.tools)
            while page.next_cursor:
                page = await self._request(self._client.list_tools(cursor=page.next_cursor))
                tools += page.tools
        except (MCPError, ValueError) as error:
            raise Failure(f"{self._entry.label} does not list its tools: {error}", retryable=False) from None
        return tools

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Return what the model should read, which may be an error. Raises a `Failure` if the server fails."""
        # JSON can spell half of a surrogate pair, which the client could not encode.
        arguments = json.loads(encodable(json.dumps(arguments, ensure_ascii=False)))
        parts: Parts = ()
        try:
            result = await self._request(self._client.call_tool(name, arguments))
            text, is_error = _text_of(result), result.is_error
            texts = [without(self._entry.secrets, _block_text(block)) for block in result.content]
            parts = parts_of_mcp_blocks([block.model_dump() for block in result.content], texts)
        except (MCPError, ValueError, RuntimeError) as error:  # The server refused the call, or gave no valid result.
            text, is_error = str(error), True
        text = without(self._entry.secrets, encodable(text))
        if not is_error:
            return ToolResult(text, parts=parts)
        error_result = tool_error(name, text.removeprefix(f"Error executing tool {name}: "))
        return replace(error_result, parts=parts and (tool_error(name, "").text, *parts))

    async def close(self) -> None:
        """End the session. A server that is stuck or has failed gets no time to end by itself."""
        is_healthy = self.is_usable
        self._is_idle = False
        self._closing.set()
        try:
            if self._holder:
                if not self._ready.is_set():
                    self._holder.cancel()
                await asyncio.wait([self._holder], timeout=_CLOSE_S)
                self._holder.cancel()
        finally:
            if self._process:
                await self._process.stop(at_once=not is_healthy)

    async def _hold(self) -> Exception | None:
        """Keep the client open until `close`. Return the error that ends it sooner, if any."""
        try:
            transport = self._process.transport() if self._process else self._http_transport()
            async with Client(transport, cache=None, validate_tool_results=False) as self._client:
                self._ready.set()
                await self._closing.wait()
        except Exception as error:
            return error
        return None

    async def _request(self, work: Coroutine[Any, Any, T]) -> T:
        """Return the reply. Raises `MCPError` if that is an error, and `Failure` if there is none."""
        assert self._holder
        self._is_idle = False
        request = asyncio.create_task(work)
        try:
            await asyncio.wait([request, self._holder], return_when=asyncio.FIRST_COMPLETED)
            error = request.exception() if request.done() else self._holder.result()
            is_closed = isinstance(error, ConnectionClosedError)
            if self._holder.done() or is_closed or (error and self._is_refused()):
                raise await self._failure(error, is_closed)
        finally:
            request.cancel()
        self._is_idle = True
        return request.result()

    def _is_refused(self) -> bool:
        """Say whether the last HTTP status is about the server or the login. These are about the call itself."""
        return self._http_error is not None and self._http_error.response.status_code not in (400, 413, 422)

    async def _failure(self, error: BaseException | None, is_closed: bool) -> Failure:
        if self._process:
            return await self._process.death()
        if self._http_error:
            was_restarted = (
                self._ready.is_set() and self._http_error.response.status_code == 404
            )  # It lost the session.
            error = ConnectionError("it no longer knows the session") if was_restarted else self._http_error
        elif is_closed or error is None:
            error = ConnectionError("it closed the connection")
        return request_failure(self._entry.label, error)

    @asynccontextmanager
    async def _http_transport(self) -> AsyncIterator[Any]:
        url = self._entry.url
        if self._entry.transport == "sse":
            transport = sse_client(url, httpx_client_factory=self._http_client, max_sse_event_size=None)
            async with transport as streams:
                yield streams
        else:
            async with self._http_client() as http:
                transport = streamable_http_client(url, http_client=http, max_sse_event_size=None)
                async with transport as streams:
                    yield streams

    def _http_client(self, *_: Any, **__: Any) -> httpx2.AsyncClient:
        """Return a client with the server's headers. The arguments are the defaults that `sse_client` passes."""

        async def note_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self._http_error = None
                if response.is_error:
                    reason = f"HTTP {response.status_code} {response.reason_phrase}"
                    self._http_error = httpx2.HTTPStatusError(reason, request=response.request, response=response)
                    if self._entry.transport == "sse":  # That transport would go on waiting for the reply.
                        self._closing.set()

        return httpx2.AsyncClient(
            headers=self._entry.headers,
            verify=_ssl_context(),
            trust_env=may_use_proxy(self._entry.url),
            timeout=httpx2.Timeout(None, connect=CONNECT_S),
            # Servers commonly drop an idle connection after 5 s, and a request at that moment would fail.
            limits=httpx2.Limits(keepalive_expiry=1.0),
            event_hooks={"response": [note_status]},
        )


def _text_of(result: CallToolResult) -> str:
    """Return a result as text, with a line for each block. The model is told of a block that is no text."""
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_block_text, result.content))


def _block_text(block: Any) -> str:
    if block.type == "resource_link":
        return str(block.uri)
    content = block.resource if block.type == "resource" else block
    return getattr(content, "text", f"[{block.type} that cannot be shown]")
