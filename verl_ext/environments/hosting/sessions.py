"""The rollout worker's side of an episode's process: getting one, asking it within a deadline, and ending it."""

import asyncio
import resource
import socket
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import psutil

from verl_ext.config.settings import AgentSettings
from verl_ext.core.errors import RunError
from verl_ext.core.outages import Failure
from verl_ext.core.redaction import remember
from verl_ext.environments.hosting import host
from verl_ext.environments.hosting.loading import load_for_threads
from verl_ext.environments.hosting.requests import Begin
from verl_ext.system import janitor
from verl_ext.system.activity import bounded_waits
from verl_ext.system.forks import START_TIMEOUT_S, ForkServer
from verl_ext.system.line import Line
from verl_ext.user_code import Reads, reads_by

RELEASE_S = 10.0
"""The most that an episode gets to release its environment, before its process is killed."""


class Hosts:
    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self.timeout_s = None if settings.in_process else settings.timeout_s
        # On threads, episode functions would wait for each other's hold on the global random generators.
        self.places = asyncio.Semaphore(
            1 if settings.in_process and settings.episode_function else settings.max_processes
        )
        self._server = ForkServer(partial(host.load_for_processes, settings.toolbox, settings.episode_function), "tool")
        self._chores: set[asyncio.Task[Any]] = set()

    async def start(self) -> Reads:
        """Return what the user's code read as it loaded."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if (
            0 <= soft < (needed := 4 * self._settings.max_processes + 1024)
        ):  # a line each, and connections to the endpoint
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
        if self._settings.in_process:
            self._code = load_for_threads(self._settings.toolbox, self._settings.episode_function)
            return reads_by([self._settings.episode_function, *self._settings.toolbox.codes])
        return await self._server.start()

    async def close(self) -> None:
        if self._chores:
            await asyncio.wait(self._chores, timeout=RELEASE_S + 1)
        self._server.close()

    def in_background(self, chore: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)
        return task

    async def connect(self, setup_seed: int) -> tuple[Line, psutil.Process | None]:
        ours, theirs = socket.socketpair()
        line, process = Line(*await asyncio.open_connection(sock=ours)), None
        if self._settings.in_process:
            threading.Thread(target=host.serve, args=(self._code, theirs), name="episode", daemon=True).start()
            return line, None
        try:
            with theirs:
                process = await self._server.fork(theirs, setup_seed)
        finally:
            if not process:
                line.close()
        return line, process


class Session:
    """One attempt at an episode. It has no process until it first needs one."""

    def __init__(self, hosts: Hosts, seed: int, setup_seed: int) -> None:
        self._hosts, self.seed, self.setup_seed, self.timeout_s = hosts, seed, setup_seed, hosts.timeout_s
        self._connecting: asyncio.Task[tuple[Line, psutil.Process | None]] | None = None
        self._is_interrupted = False
        self.retries: Counter[int] = Counter()
        """Of calls, by their seed."""
        self.on_request: Callable[[Any], Awaitable[Any]] | None = None
        self.seconds = 0.0
        """Spent waiting for the user's code."""

    @property
    def is_open(self) -> bool:
        return bool(self._connecting)

    @property
    def is_intact(self) -> bool:
        return not self._is_interrupted and not self._listening.done()

    async def open(self) -> None:
        if self._connecting:
            return
        await self._hosts.places.acquire()
        self._connecting = self._hosts.in_background(self._connect())
        try:
            self._line, _ = await asyncio.shield(self._connecting)
            await asyncio.wait_for(self._line.ask(Begin(self.seed, self.setup_seed)), START_TIMEOUT_S)
        except (OSError, EOFError) as error:
            cause = str(error) or "it ended or hung while it imported your code"
            raise Failure(f"No process could be started for the episode: {cause}.", may_pass=True) from None

    async def ask(self, request: Any, who: str, has_deadline: bool = True) -> Any:
        """Raise `Failure` if the user's code fails, hangs or dies."""
        began = time.monotonic()
        try:
            async with asyncio.timeout(self.timeout_s if has_deadline else None):
                with bounded_waits if has_deadline and self.timeout_s else nullcontext():
                    answer, secrets = await self._line.ask(request)
        except TimeoutError:
            self._is_interrupted = True
            raise self.overdue(who) from None
        except EOFError:
            raise Failure(f"{who} failed: its process died.", may_pass=True) from None
        except asyncio.CancelledError:
            self._is_interrupted = True
            raise
        finally:
            self.seconds += time.monotonic() - began if has_deadline else 0
        remember(secrets)
        if isinstance(answer, Failure | RunError):
            raise answer
        return answer

    def overdue(self, who: str) -> Failure:
        key = "actor_rollout_ref.rollout.agent.timeout_s"
        return Failure(f"{who} took more than {self.timeout_s:g} s ({key}).", may_pass=True)

    def close(self) -> None:
        """Nobody waits for the release, but the episode keeps its place until then."""
        if self._connecting:
            self._hosts.in_background(self._end(self._connecting))

    async def _connect(self) -> tuple[Line, psutil.Process | None]:
        line, process = await self._hosts.connect(self.setup_seed)
        self._listening = asyncio.create_task(self._listen(line))
        return line, process

    async def _listen(self, line: Line) -> None:
        while request := await line.next_request():
            if self.on_request:
                line.answer(request, self.on_request(request.content), asyncio.get_running_loop())

    async def _end(self, connecting: Awaitable[tuple[Line, psutil.Process | None]]) -> None:
        try:
            with suppress(OSError, RunError):  # `open` has reported it
                line, process = await connecting
                if process and self._is_interrupted:
                    with suppress(psutil.Error):
                        process.send_signal(host.INTERRUPT)
                self.on_request = None
                with suppress(OSError):
                    line.hang_up()
                await asyncio.wait([self._listening], timeout=self.timeout_s and min(self.timeout_s, RELEASE_S))
                if process and not self._listening.done():
                    await asyncio.to_thread(lambda: janitor.end(janitor.with_descendants([process])))
                line.close()
        finally:
            self._hosts.places.release()
