"""Starting, calling and ending helper processes. `child.py` is the other side, which runs inside them.

The owner waits for the helper: at the start for its process id and then for the load, each with a timeout, and in
`close` for its clean-up. Calls in between have no deadline here; the caller sets one.
"""

import asyncio
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from verl_ext.core.errors import UserError
from verl_ext.processes import child
from verl_ext.processes.child import Handler
from verl_ext.processes.connection import Connection
from verl_ext.processes.group import ProcessGroup
from verl_ext.processes.reaper import python_environment
from verl_ext.processes.tree import kill_trees

_LOAD_TIMEOUT_S = 900.0
"""How long users' code may take to load. It may download a model."""
_FORK_TIMEOUT_S = 60.0


class HelperProcess:
    """A process in which a `Handler` answers requests. Its prints go to our output, and never mix with the replies.

    helper = await HelperProcess.spawn(load, "scoring")
    reply = await asyncio.wait_for(helper.connection.request(question), 10)  # EOFError if the process dies
    helper.kill()
    """

    def __init__(self, channel: socket.socket, connection: Connection) -> None:
        self.connection = connection
        self.process: psutil.Process | None = None
        """None if the handler runs on a thread."""
        self.report: Any = None
        """What the loading function returned for the owner, beside the handler. A pool gets the capacity this way."""
        self._channel = channel
        self._group: ProcessGroup | None = None
        """None for a fork or a thread."""

    @classmethod
    async def spawn(cls, load: Callable[[], tuple[Handler, Any]], label: str) -> "HelperProcess":
        """Start a fresh interpreter, and call `load` there. It returns the handler and a `report` for the caller.

        `label` names the process in messages and in `ps`. Raises `UserError` if `load` does, or if the process dies or
        hangs before `load` returns.
        """
        return await cls._spawn("handler", load, label)

    @classmethod
    async def on_thread(cls, handler: Handler, label: str) -> "HelperProcess":
        """Serve the handler on a thread of this process, where a debugger can reach it but nothing can kill it."""
        ours, theirs = socket.socketpair()
        arguments = theirs, handler, asyncio.new_event_loop()
        threading.Thread(target=child.serve, args=arguments, name=label, daemon=True).start()
        return cls(ours, await Connection.open(ours))

    async def close(self, grace_s: float | None, interrupt: bool = False) -> None:
        """Let the handler clean up, and kill the process if that takes longer than `grace_s`.

        `interrupt` first breaks off the call that a fork is running, which would otherwise use up that time.
        """
        if interrupt and self.process:
            with suppress(psutil.Error):
                self.process.send_signal(child.INTERRUPT)
        self.connection.hang_up()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.connection.ended.wait(), grace_s)
        # A spawned process always has its group killed. A fork that ended in time is cleaned up by its server.
        if self._group or not self.connection.ended.is_set():
            await asyncio.to_thread(self._kill_processes)
        self.connection.close()

    def kill(self) -> int | None:
        """Kill the process and whatever it started. Return its exit status, which is not known for a fork."""
        self.connection.close()
        return self._kill_processes()

    @classmethod
    async def _spawn(cls, kind: str, load: Callable[[], tuple[Any, Any]], label: str) -> "HelperProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            helper = cls(ours, await Connection.open(ours))
            try:
                helper._group = ProcessGroup(
                    [sys.executable, "-u", "-m", child.__name__, kind, str(theirs.fileno()), label],
                    pass_fds=[theirs.fileno()],
                    env=python_environment() | {"PYTHONHASHSEED": "0"},
                )
            except BaseException:
                helper.kill()
                raise
        await helper._identify(label, _LOAD_TIMEOUT_S)
        await helper._load(label, load)
        return helper

    def _kill_processes(self) -> int | None:
        if self._group:
            return self._group.kill()
        kill_trees([self.process] if self.process else [])
        return None

    async def _identify(self, label: str, timeout_s: float) -> None:
        """Ask the process for its id, so that it can be killed."""
        pid = await self._startup_request(label, None, timeout_s)
        with suppress(psutil.NoSuchProcess):  # The next request reports its death.
            self.process = psutil.Process(pid)

    async def _load(self, label: str, load: Callable[..., tuple[Any, Any]]) -> None:
        self.report = await self._startup_request(label, load, _LOAD_TIMEOUT_S)

    async def _startup_request(self, label: str, content: Any, timeout_s: float) -> Any:
        """Return the reply, or kill the process and raise."""
        try:
            async with asyncio.timeout(timeout_s):
                # Pickled twice, so that the child can report a `UserError` that is raised while it unpickles.
                reply = await self.connection.request(pickle.dumps(content))
            if isinstance(reply, UserError):
                raise reply
            return reply
        except BaseException as error:
            status = self.kill()
            if isinstance(error, TimeoutError):
                raise UserError(f"A {label} process did not start in {timeout_s:g} s. Check your imports.") from None
            if isinstance(error, EOFError):
                how = "" if status is None else f" (exit status {status})"
                raise UserError(f"A {label} process died as it started{how}. See its output.") from None
            raise


class ForkServer:
    """A process that loads users' code once, and forks a `HelperProcess` for each job in a few milliseconds.

    Each fork starts from the state after the load, and can be killed alone. Processes that it starts end with it.
    """

    def __init__(self, preload: Callable[[], tuple[Any, Any]], label: str) -> None:
        """`preload` is called in the server. It returns what the forks share, and a report for `start` to return."""
        self._preload, self._label = preload, label
        self._lock = asyncio.Lock()
        self._server: HelperProcess | None = None

    async def start(self) -> Any:
        self._server = await HelperProcess._spawn("forks", self._preload, self._label)
        return self._server.report

    async def fork(self, load: Callable[[Any], tuple[Handler, Any]]) -> HelperProcess:
        """Fork a process, and call `load` there with what was preloaded. It returns the handler and a report.

        Raises `OSError` if the fork fails or dies. A server that has died is replaced first.
        """
        async with self._lock:  # One at a time, because the socket holds only so many descriptors.
            if not self._server or self._server.connection.ended.is_set():
                self.close()
                await self.start()
            helper = await self._new_fork()
        try:
            await helper._load(self._label, load)
        except UserError as error:
            raise OSError(str(error)) from None
        return helper

    def close(self) -> None:
        """Kill the server, its forks, and whatever they started."""
        if self._server:
            self._server.kill()
            self._server = None

    async def _new_fork(self) -> HelperProcess:
        """Send the server one end of a new socket, which makes it fork, and wait for the fork to answer there."""
        assert self._server
        server_channel = self._server._channel
        ours, theirs = socket.socketpair()
        with theirs:
            helper = HelperProcess(ours, await Connection.open(ours))
            with suppress(OSError):  # Then no fork answers, which is handled below.
                socket.send_fds(server_channel, [b"f"], [theirs.fileno()])
        try:
            await helper._identify(self._label, _FORK_TIMEOUT_S)
        except UserError as error:
            if isinstance(error.__context__, TimeoutError):  # The server hangs, so the next call replaces it.
                self.close()
            raise OSError(str(error)) from None
        return helper
