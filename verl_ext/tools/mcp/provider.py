"""The `ToolProvider` of an MCP server.

MCP has no way to reset a server. So each episode gets a connection of its own at its first call, and over stdio that
is a new process. Episodes then cannot see each other's state, whatever their timing. Only a server that the user has
declared stateless is used by one episode after another.
"""

import asyncio
import importlib.metadata
import logging
import time
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from verl_ext.compat.verl.keys import AGENT
from verl_ext.core.errors import UserError
from verl_ext.core.redaction import without_known_secrets
from verl_ext.core.task import Task
from verl_ext.system.machine import core_count
from verl_ext.tools.base import CallTool, ToolResult, ToolServer, ToolSession, deadline, server_tool
from verl_ext.tools.mcp.config import ServerEntry, read_mcp_config
from verl_ext.tools.mcp.pool import ConnectionPool

if TYPE_CHECKING:
    from verl_ext.tools.mcp.connection import McpConnection

logger = logging.getLogger(__name__)
_MIN_START_S = 30.0
"""A server may take this long to start, even if the deadline of a call is shorter."""
_OLDEST_VERSION = (2, 4)


def mcp_servers(path: str, selection: list[str], stateless: list[str], timeout_s: float) -> "list[McpServer]":
    """Return a provider for each server of an MCP config that has tools in `selection`. None is contacted yet."""
    _require_package()
    entries = read_mcp_config(path)
    names = [entry.name for entry in entries]
    if unknown := [name for name in stateless if name not in names]:
        raise UserError(f"{AGENT}.mcp_stateless names '{unknown[0]}', but the servers are: {', '.join(names)}.")
    patterns: dict[str, list[str]] = {name: [] if selection else ["*"] for name in names}
    for choice in selection:
        server, _, tool = choice.rpartition("/")
        if server not in patterns:
            raise UserError(f"{AGENT}.mcp_tools has '{choice}'. Write SERVER/TOOL, with one of: {', '.join(names)}.")
        patterns[server].append(tool)
    chosen = [entry for entry in entries if patterns[entry.name]]
    return [McpServer(entry, patterns[entry.name], entry.name in stateless, timeout_s) for entry in chosen]


class McpServer(ToolServer):
    """Offers those tools of one MCP server whose names match one of the `patterns`."""

    def __init__(self, entry: ServerEntry, patterns: list[str], is_stateless: bool, timeout_s: float) -> None:
        self.name, self.timeout_s = entry.label, timeout_s
        self._entry, self._patterns, self._is_stateless = entry, patterns, is_stateless
        self._start_s = max(timeout_s, _MIN_START_S)
        self._start_slots: asyncio.Semaphore | nullcontext[None] = nullcontext()
        self._pool: ConnectionPool | None = None

    def identity(self) -> Any:
        return self._entry.identity

    async def discover(self) -> None:
        _connection_class()  # The import should not count towards the server's time.
        began = time.monotonic()
        connection = await self.connect()
        try:
            async with deadline(self.name, self._start_s):
                listed = sorted(await connection.list_tools(), key=lambda tool: tool.name)
            seconds = time.monotonic() - began
        finally:
            await connection.close()
        names = [tool.name for tool in listed]
        if unmatched := [pattern for pattern in self._patterns if not any(fnmatchcase(n, pattern) for n in names)]:
            if not names:
                raise UserError(f"{self.name} has no tools. Remove it from {AGENT}.mcp_config.")
            raise UserError(
                f"{self.name} has no tool '{unmatched[0]}' ({AGENT}.mcp_tools). It has: {', '.join(names)}."
            )
        self.tools = [
            server_tool(tool.name, *without_known_secrets([tool.description, tool.input_schema]))
            for tool in listed
            if any(fnmatchcase(tool.name, pattern) for pattern in self._patterns)
        ]
        if self._entry.transport == "stdio" and not self._is_stateless:
            logger.info(
                "%s took %.1f s to start. Each episode that calls it starts its own. If it keeps nothing between "
                "calls, %s.mcp_stateless=[%s] saves that.",
                *(self.name, seconds, AGENT, self._entry.name),
            )

    async def start(self) -> None:
        _connection_class()  # Importing it later would hold up the episodes that are running.
        if self._entry.transport == "stdio":  # Hundreds that start at once would all miss their deadline.
            self._start_slots = asyncio.Semaphore(2 * core_count())
        self._pool = ConnectionPool(self.connect) if self._is_stateless else None

    def session(self, task: Task, seed: int, setup_seed: int) -> ToolSession:
        return _SharedSession(self, self._pool) if self._pool else _PrivateSession(self)

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()

    async def connect(self) -> "McpConnection":
        """Return a new connection that is open, or raise a `Failure`."""
        connection = _connection_class()(self._entry)
        try:
            async with self._start_slots, deadline(f"{self.name}, to start,", self._start_s):
                await connection.open()
        except BaseException:
            await connection.close()
            raise
        return connection

    async def call(self, connection: "McpConnection", call: CallTool) -> ToolResult:
        async with deadline(f"The tool '{call.name}'", self.timeout_s):
            return await connection.call(call.name, call.arguments)


class _PrivateSession(ToolSession):
    """An episode's own connection. If it is lost, so is the episode's state, and the episode must begin again."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._connection: McpConnection | None = None

    async def open(self) -> None:
        self._connection = await self._server.connect()

    async def call(self, call: CallTool) -> ToolResult:
        assert self._connection
        return await self._server.call(self._connection, call)

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()


class _SharedSession(ToolSession):
    """An episode's calls to a stateless server. Each borrows a connection, and can be repeated on another."""

    def __init__(self, server: McpServer, pool: ConnectionPool) -> None:
        self._server, self._pool = server, pool

    async def open(self) -> None:
        pass

    async def call(self, call: CallTool) -> ToolResult:
        async with self._pool.borrowed() as connection:
            return await self._server.call(connection, call)

    def can_repeat(self, call: CallTool) -> bool:
        return True

    async def close(self) -> None:
        pass


def _connection_class() -> "type[McpConnection]":
    """Import the client. It is optional, and slow to import."""
    from verl_ext.tools.mcp.connection import McpConnection

    return McpConnection


def _require_package() -> None:
    try:
        version = tuple(map(int, importlib.metadata.version("mcp").split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        version = ()
    if version < _OLDEST_VERSION:
        raise UserError(f"{AGENT}.mcp_config needs the package mcp, 2.4 or later. Run: pip install 'mcp>=2.4,<3'")
