"""A pool of helper processes whose calls have a deadline. Rewards and data loaders run in such pools.

The user of a pool supplies a `PoolHandler`, such as `RewardRunner`, which runs in each process. Who waits for whom:

- `call` queues a call and waits for its `Outcome`. `_dispatch` sends queued calls to processes with room.
- A process says when it begins a call, and a timer then waits for the deadline. If that passes, the process is killed,
  even if the caller has stopped waiting.
- One `_supervise` task for each process waits for the process to end. It then queues the unfinished calls again, and
  starts a replacement.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from verl_ext.core.errors import RunError, UserError
from verl_ext.processes.connection import Connection, Request
from verl_ext.processes.helper import HelperProcess
from verl_ext.system.activity import bounded_waits
from verl_ext.system.concurrency import together

logger = logging.getLogger(__name__)

MAX_TIMEOUTS, MAX_DEATHS = 2, 3
"""A call is given up after it has missed so many deadlines, or so many processes have died while running it."""
_PICK_UP_TIMEOUT_S = 120.0
"""How much longer than the deadline a process may take to begin a call that it was sent."""
_GRACE_S = 0.05
"""The wait after a deadline, in which a busy event loop can still read a reply that came in time."""


class PoolHandler(Protocol):
    """The object that each process of a pool builds once, and then gives its calls to.

    For each call, the process runs `prepare`, has the pool start the deadline, runs `begin`, and awaits what that
    returned. The awaited value becomes `Outcome.result`, so an error must be returned and not raised.

    class Doubler:
        capacity = 1
        def prepare(self, number): pass
        def begin(self, number): return asyncio.sleep(0, result=2 * number)
    """

    capacity: int
    """How many calls one process may be sent at once. More than 1 helps only if `begin` returns async work."""

    def prepare(self, request: Any) -> None:
        """Do the work that must not count against the deadline, such as a slow import."""

    def begin(self, request: Any) -> Awaitable[Any]:
        """Start the call, on the main thread and outside the event loop. What this returns is then awaited."""


@dataclass(frozen=True)
class Outcome:
    """How a call ended: with the handler's `result`, or given up after timeouts or crashes."""

    result: Any = None
    """What the handler returned, which may be an error object. It is None if the call was given up."""
    timeouts: int = 0
    """How many attempts missed the deadline. A later attempt may still have given a result."""
    crash_reason: str | None = None
    """If the call was given up after `MAX_DEATHS` crashes, a phrase such as "died with exit status 1, 3 times over"."""

    @property
    def timed_out(self) -> bool:
        """Whether the call was given up after `MAX_TIMEOUTS` missed deadlines."""
        return self.timeouts == MAX_TIMEOUTS


@dataclass
class _Call:
    """A request through all its attempts, with the number that timed out and the number whose process died."""

    request: Any
    future: asyncio.Future[Outcome]
    timeouts: int = 0
    deaths: int = 0
    timer: asyncio.TimerHandle | None = None

    @property
    def is_last_attempt(self) -> bool:
        return self.timeouts == MAX_TIMEOUTS - 1 or self.deaths == MAX_DEATHS - 1

    def resolve(self, result: Any = None, crash_reason: str | None = None) -> None:
        if not self.future.done():
            self.future.set_result(Outcome(result, self.timeouts, crash_reason))

    def cancel_timer(self) -> None:
        if self.timer:
            self.timer.cancel()


@dataclass
class _Worker:
    """A process of the pool, and the calls that it has been sent."""

    helper: HelperProcess
    missed_deadline: bool = False
    calls: dict[int, _Call] = field(default_factory=dict)

    def has_room(self, call: _Call) -> bool:
        # A last attempt gets a process to itself, so that no call fails through another's fault.
        is_exclusive = any(each.is_last_attempt for each in (call, *self.calls.values()))
        capacity = 1 if is_exclusive else self.helper.report  # `_load` reports the handler's capacity
        return len(self.calls) < capacity and not self.helper.connection.ended.is_set()

    def set_deadline(self, call: _Call, seconds: float) -> None:
        def expire() -> None:
            call.timeouts += 1
            self.missed_deadline = True
            self.kill()

        def expire_soon() -> None:
            call.timer = loop.call_later(_GRACE_S, expire)

        loop = asyncio.get_running_loop()
        call.cancel_timer()
        call.timer = loop.call_later(seconds, expire_soon)

    def kill(self) -> int | None:
        for call in self.calls.values():
            call.cancel_timer()
        return self.helper.kill()


class ProcessPool:
    """Runs calls in `size` processes, which are replaced when they hang or die. Their calls are then tried again.

    pool = ProcessPool(build, size=4, timeout_s=30, label="scoring", timeout_key="reward.timeout_s")
    await pool.start()
    outcome = await pool.call(request)
    """

    def __init__(
        self, build: Callable[[], PoolHandler], size: int, timeout_s: float, label: str, timeout_key: str
    ) -> None:
        """`build` is pickled, and called in each process.

        Messages call a process "a <label> process", and name `timeout_key` as the setting behind `timeout_s`.
        """
        self._load, self._size, self._timeout_s = partial(_load, build), size, timeout_s
        self._label, self._timeout_key = label, timeout_key
        self._workers: list[_Worker] = []
        self._supervisors: list[asyncio.Task[None]] = []
        self._queue: deque[_Call] = deque()
        self._call_ids = itertools.count()
        self._failure: RunError | None = RunError(f"The {label} pool is not running.")
        self.restarts = 0

    @property
    def pids(self) -> list[int]:
        return [worker.helper.process.pid for worker in self._workers if worker.helper.process]

    async def start(self) -> None:
        """Return once every process has built its handler."""
        try:
            workers = await together(self._start_worker() for _ in range(self._size))
        except BaseException:
            await self.close()
            raise
        self._failure = None
        self._supervisors = [asyncio.create_task(self._supervise(worker)) for worker in workers]

    async def call(self, request: Any) -> Outcome:
        """Run one call. This raises only if the pool is closed or cannot replace a process."""
        if self._failure:
            raise self._failure
        self._queue.append(call := _Call(request, asyncio.get_running_loop().create_future()))
        self._dispatch()
        with bounded_waits:
            return await call.future

    async def close(self) -> None:
        self._fail(RunError(f"The {self._label} pool was closed."))
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    def _fail(self, error: RunError) -> None:
        """Kill every process, and make all calls raise `error` from now on."""
        self._failure = error
        for supervisor in self._supervisors:
            supervisor.cancel()
        while self._workers:
            worker = self._workers.pop()
            worker.kill()
            self._queue.extend(worker.calls.values())
        while self._queue:
            if not (future := self._queue.pop().future).done():
                future.set_exception(error)

    async def _start_worker(self) -> _Worker:
        self._workers.append(worker := _Worker(await HelperProcess.spawn(self._load, self._label)))

        def on_call_begun(notice: Request) -> None:
            call_id = notice.content  # sent by `_AnnouncingHandler`
            worker.set_deadline(worker.calls[call_id], self._timeout_s)

        worker.helper.connection.on_request = on_call_begun
        return worker

    def _dispatch(self) -> None:
        """Send queued calls in order, each to the least busy process with room. Cancelled calls are dropped."""
        while self._queue:
            if not (call := self._queue[0]).future.done():
                if not (free := [worker for worker in self._workers if worker.has_room(call)]):
                    return
                self._send(min(free, key=lambda worker: len(worker.calls)), call)
            self._queue.popleft()

    def _send(self, worker: _Worker, call: _Call) -> None:
        def on_reply(reply: asyncio.Future[Any]) -> None:
            if not reply.exception() and not worker.missed_deadline:  # Otherwise `_supervise` queues the call again.
                worker.calls.pop(call_id).cancel_timer()
                call.resolve(reply.result())
                self._dispatch()

        call_id = next(self._call_ids)
        worker.calls[call_id] = call
        worker.set_deadline(call, self._timeout_s + _PICK_UP_TIMEOUT_S)  # `on_call_begun` replaces this deadline
        worker.helper.connection.request((call_id, call.request)).add_done_callback(on_reply)

    async def _supervise(self, worker: _Worker) -> None:
        while True:
            await worker.helper.connection.ended.wait()
            self._retire(worker)
            self.restarts += 1
            for attempts_left in reversed(range(MAX_DEATHS)):
                try:
                    worker = await self._start_worker()
                    break
                except (UserError, OSError, ValueError) as error:
                    if not attempts_left:
                        return self._fail(RunError(f"Cannot replace a {self._label} process. {error}"))
            self._dispatch()

    def _retire(self, worker: _Worker) -> None:
        """Remove a process that has ended. Its calls go to the front of the queue, unless they are out of attempts."""
        self._workers.remove(worker)
        status = worker.kill()
        cause = f"missed {self._timeout_key}" if worker.missed_deadline else f"died with exit status {status}"
        logger.warning("A %s process %s and is being replaced.", self._label, cause)
        for call in reversed(worker.calls.values()):
            if not worker.missed_deadline:  # a kill for a missed deadline is counted in `set_deadline`
                call.deaths += 1
            if call.timeouts == MAX_TIMEOUTS:
                call.resolve()
            elif call.deaths == MAX_DEATHS:
                call.resolve(crash_reason=f"{cause}, {MAX_DEATHS} times over")
            else:
                self._queue.appendleft(call)
        self._dispatch()


@dataclass(frozen=True)
class _AnnouncingHandler:
    """Runs in a process of the pool. It tells the pool when each call begins, which starts the deadline."""

    handler: PoolHandler

    def begin(self, request: tuple[int, Any], owner: Connection) -> Awaitable[Any]:
        call_id, content = request
        self.handler.prepare(content)
        owner.notify(call_id)
        return self.handler.begin(content)

    async def close(self) -> None:
        """A pool kills its processes, so there is never anything to do."""


def _load(build: Callable[[], PoolHandler]) -> tuple[_AnnouncingHandler, int]:
    handler = build()
    return _AnnouncingHandler(handler), handler.capacity
