"""Helper processes that are killed and replaced when a call misses its deadline. Rewards and loaders run in them.

`call` queues a call and waits for its future. `_dispatch` sends queued calls to processes with room. One `_keep`
task for each process reads its replies and, once it is gone, queues its unfinished calls again and replaces it.
A deadline belongs to the call in the process, not to whoever waits for it, so it also ends a cancelled call.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from verl_ext.core.errors import RunError, UserError
from verl_ext.system.activity import bounded_waits
from verl_ext.system.child import Child, frame, receive
from verl_ext.system.concurrency import together

logger = logging.getLogger(__name__)

START_TIMEOUT_S = 900.0
"""For building the handler, which may download a model."""
PICK_UP_TIMEOUT_S = 120.0
"""Beyond the deadline, for a process to begin a call that it was sent."""
GRACE_S = 0.05
MAX_TIMEOUTS, MAX_DEATHS = 2, 3


class Handler(Protocol):
    """What each process of a pool builds once, and then gives its requests to."""

    capacity: int
    """How many calls it can have under way."""

    def prepare(self, request: Any) -> None:
        """Do what must not count against the deadline."""

    def begin(self, request: Any) -> Awaitable[Any]:
        """This is called on the main thread, outside the event loop. What it returns is then awaited."""


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    timeouts: int = 0
    death: str | None = None
    """How its process kept dying, if that is why there is no result."""

    @property
    def timed_out(self) -> bool:
        return self.timeouts == MAX_TIMEOUTS


@dataclass
class _Call:
    request: Any
    future: asyncio.Future[Outcome]
    timeouts: int = 0
    deaths: int = 0

    @property
    def alone(self) -> bool:
        """A last attempt has a process to itself, so that no call fails for a neighbour's fault."""
        return self.timeouts == MAX_TIMEOUTS - 1 or self.deaths == MAX_DEATHS - 1

    def resolve(self, result: Any = None, death: str | None = None) -> None:
        if not self.future.done():
            self.future.set_result(Outcome(result, self.timeouts, death))


@dataclass
class _Worker:
    child: Child
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    capacity: int = 0
    expired: bool = False
    calls: dict[int, _Call] = field(default_factory=dict)
    timers: dict[int, asyncio.TimerHandle] = field(default_factory=dict)

    def has_room(self, call: _Call) -> bool:
        exclusive = call.alone or any(other.alone for other in self.calls.values())
        return len(self.calls) < min(self.capacity, 1 if exclusive else self.capacity)

    def set_deadline(self, number: int, seconds: float, last: bool = False) -> None:
        if number in self.timers:
            self.timers[number].cancel()
        # In two stages: if this loop was busy, a reply that came in time must be read first.
        action = self._expire if last else lambda number: self.set_deadline(number, GRACE_S, last=True)
        self.timers[number] = asyncio.get_running_loop().call_later(seconds, action, number)

    def _expire(self, number: int) -> None:
        self.calls[number].timeouts += 1
        self.expired = True
        self.stop()

    def stop(self) -> int:
        self.capacity = 0
        for timer in self.timers.values():
            timer.cancel()
        self.writer.transport.abort()
        return self.child.kill()


class ProcessPool:
    def __init__(self, build: Callable[[], Handler], size: int, timeout_s: float, job: str, timeout_key: str) -> None:
        """`build` is pickled. Messages call a process by its `job`, and name the setting of the deadline."""
        self._build, self._size, self._timeout_s, self._job, self._timeout_key = (
            build,
            size,
            timeout_s,
            job,
            timeout_key,
        )
        self._workers: list[_Worker] = []
        self._keepers: list[asyncio.Task[Any]] = []
        self._queue: deque[_Call] = deque()
        self._numbers = itertools.count()
        self._failure: RunError | None = RunError(f"The {job} pool is not running.")
        self.restarts = 0

    @property
    def pids(self) -> list[int]:
        return [worker.child.pid for worker in self._workers]

    async def start(self) -> None:
        """Return once every process has built its handler."""
        try:
            workers = await together(self._launch() for _ in range(self._size))
        except BaseException:
            await self.close()
            raise
        self._failure = None
        self._keepers = [asyncio.create_task(self._keep(worker)) for worker in workers]

    async def call(self, request: Any) -> Outcome:
        if self._failure:
            raise self._failure
        self._queue.append(call := _Call(request, asyncio.get_running_loop().create_future()))
        self._dispatch()
        with bounded_waits:
            return await call.future

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        self._fail(RunError(f"The {self._job} pool was closed."))
        await asyncio.gather(*self._keepers, return_exceptions=True)

    def _fail(self, error: RunError) -> None:
        self._failure = error
        while self._workers:
            (worker := self._workers.pop()).stop()
            self._queue.extend(worker.calls.values())
        while self._queue:
            if not (future := self._queue.pop().future).done():
                future.set_exception(error)

    def _dispatch(self) -> None:
        while self._queue:
            call = self._queue[0]
            if not call.future.done():
                free = [worker for worker in self._workers if worker.has_room(call)]
                if not free:
                    return
                worker, number = min(free, key=lambda worker: len(worker.calls)), next(self._numbers)
                worker.calls[number] = call
                worker.set_deadline(number, self._timeout_s + PICK_UP_TIMEOUT_S)
                worker.writer.write(frame((number, call.request)))
            self._queue.popleft()

    async def _launch(self) -> _Worker:
        greeting, child = frame(self._build), Child("verl_ext.system.pool_worker", self._job)
        try:
            worker = _Worker(child, *await asyncio.open_connection(sock=child.socket))
        except BaseException:
            child.kill()
            raise
        self._workers.append(worker)
        worker.writer.write(greeting)
        try:
            reply = await asyncio.wait_for(receive(worker.reader), START_TIMEOUT_S)
        except TimeoutError:
            reply = UserError(f"A {self._job} process did not start within {START_TIMEOUT_S:g} s. Check your imports.")
        except (EOFError, OSError):
            reply = UserError(
                f"A {self._job} process died as it started (exit status {worker.stop()}). See its output."
            )
        if isinstance(reply, UserError):
            self._workers.remove(worker)
            worker.stop()
            raise reply
        worker.capacity = reply
        return worker

    async def _keep(self, worker: _Worker) -> None:
        while True:
            with suppress(EOFError, OSError):
                await self._read_replies(worker)
            if self._failure:
                return
            self._requeue(worker)
            self.restarts += 1
            for attempts_left in reversed(range(MAX_DEATHS)):
                try:
                    worker = await self._launch()
                    break
                except (UserError, OSError, ValueError) as error:
                    if self._failure or not attempts_left:
                        return self._fail(self._failure or RunError(f"Cannot replace a {self._job} process. {error}"))

    async def _read_replies(self, worker: _Worker) -> None:
        while True:
            self._dispatch()
            number, *results = await receive(worker.reader)
            if worker.expired:
                return
            if not results:
                worker.set_deadline(number, self._timeout_s)
            else:
                worker.timers.pop(number).cancel()
                worker.calls.pop(number).resolve(*results)

    def _requeue(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        status = worker.stop()
        cause = f"missed {self._timeout_key}" if worker.expired else f"died with exit status {status}"
        logger.warning("A %s process %s and is being replaced.", self._job, cause)
        for call in reversed(worker.calls.values()):
            call.deaths += not worker.expired
            if call.timeouts == MAX_TIMEOUTS:
                call.resolve()
            elif call.deaths == MAX_DEATHS:
                call.resolve(death=f"{cause}, {MAX_DEATHS} times over")
            else:
                self._queue.appendleft(call)
        self._dispatch()
