"""An MCP server that runs as a process of ours, and talks in lines of JSON on its standard input and output.

The `mcp` package has a transport for this, but its servers outlive a run that is killed, and it passes their error
output on with any secrets in it.
"""

import asyncio
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any

import anyio
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from verl_ext.core.outages import Failure
from verl_ext.core.redaction import redacted
from verl_ext.processes.group import ProcessGroup
from verl_ext.tools.mcp.config import ServerEntry

_MAX_MESSAGE_MIB = 64
_KEPT_OUTPUT_BYTES = 4000
_EXIT_S = 2.0
"""How long a server may take to end by itself, once its input is closed."""


class StdioServer:
    """A server's process. It is killed, with all that it has started, by `stop` or when this process ends."""

    def __init__(self, entry: ServerEntry) -> None:
        self._entry = entry
        self._pipes: list[asyncio.BaseTransport] = []
        self._input: asyncio.WriteTransport | None = None
        self._error_reader: asyncio.Task[None] | None = None
        self._last_output = b""
        self._problem = "has ended"
        try:
            self._group = ProcessGroup(
                entry.command,
                env=get_default_environment() | {"PYTHONHASHSEED": "0"} | entry.env,
                cwd=entry.cwd if entry.cwd and Path(entry.cwd).is_dir() else None,  # Another node may lack it.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            raise Failure(redacted(f"{entry.label} cannot be started: {error}"), retryable=True) from None

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[tuple[Any, Any]]:
        """Yield the streams of messages from and to the server, as `mcp.Client` takes them."""
        process = self._group.leader
        self._input, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, process.stdin)
        self._error_reader = asyncio.create_task(self._keep_errors(await self._reader(process.stderr)))
        output = await self._reader(process.stdout)
        to_client, from_server = anyio.create_memory_object_stream[SessionMessage](0)
        to_server, from_client = anyio.create_memory_object_stream[SessionMessage](0)
        with to_client, from_server, to_server, from_client:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._receive, output, to_client)
                tasks.start_soon(self._send, from_client)
                yield from_server, to_server
                tasks.cancel_scope.cancel()

    async def death(self) -> Failure:
        """Explain why the server no longer answers, with the end of what it has printed."""
        await self._wait_for_exit()
        output = self._last_output.decode(errors="replace").strip()
        quoted = f" Its last output:\n{output}" if output else ""
        return Failure(redacted(f"{self._entry.label} {self._problem}.{quoted}"), retryable=True)

    async def stop(self, at_once: bool) -> None:
        try:
            if self._input:
                self._input.close()
            if not at_once:
                await self._wait_for_exit()
        finally:
            for pipe in self._pipes:
                pipe.close()
            await asyncio.to_thread(self._group.kill)

    async def _wait_for_exit(self) -> None:
        if self._error_reader:  # It ends when the process does.
            await asyncio.wait([self._error_reader], timeout=_EXIT_S)

    async def _reader(self, pipe: IO[bytes] | None) -> asyncio.StreamReader:
        reader = asyncio.StreamReader(limit=_MAX_MESSAGE_MIB << 20)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
        self._pipes.append(transport)
        return reader

    async def _receive(self, output: asyncio.StreamReader, to_client: Any) -> None:
        with to_client, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            while line := await self._next_line(output):
                try:
                    message = jsonrpc_message_adapter.validate_json(line.decode(errors="replace"), by_name=False)
                except ValueError:  # a stray `print`
                    self._keep(line)
                else:
                    await to_client.send(SessionMessage(message))

    async def _next_line(self, output: asyncio.StreamReader) -> bytes:
        try:
            return await output.readline()
        except ValueError:
            self._problem = f"sent a message of more than {_MAX_MESSAGE_MIB} MiB"
            return b""

    async def _send(self, from_client: Any) -> None:
        assert self._input
        async for sent in from_client:
            if not self._input.is_closing():
                self._input.write(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    async def _keep_errors(self, errors: asyncio.StreamReader) -> None:
        while output := await errors.read(1 << 16):
            self._keep(output)

    def _keep(self, output: bytes) -> None:
        """Keep the last whole lines. Part of a line might hold part of a secret, which could not be recognised."""
        self._last_output += output
        if len(self._last_output) > _KEPT_OUTPUT_BYTES:
            self._last_output = self._last_output[-_KEPT_OUTPUT_BYTES:].partition(b"\n")[2]
