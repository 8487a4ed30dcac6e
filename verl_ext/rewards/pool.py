"""Scoring processes that are killed and replaced when a call misses its deadline.

`score` queues a call and waits for its future. `_dispatch` sends queued calls to processes with room. One `_keep`
task for each process reads its replies and, once it is gone, queues its unfinished calls again and replaces it.
A deadline belongs to the call in the process, not to whoever waits for it, so it also ends a cancelled call.
"""

import asyncio
import itertools
import logging
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from verl_ext.core.errors import RunError, UserError
from verl_ext.core.task import Prompt
from verl_ext.rewards.spec import RewardRequest, RewardResult, RewardSpec
from verl_ext.system.child import Child, frame, receive

logger = logging.getLogger(__name__)

START_TIMEOUT_S = 900.0
"""For loading the reward, which may download a model."""
PICK_UP_TIMEOUT_S = 120.0
"""Beyond the deadline, for a process to begin a call that it was sent."""
GRACE_S = 0.05
MAX_TIMEOUTS, MAX_DEATHS = 2, 3


@dataclass
class _Call:
    request: RewardRequest
    future: asyncio.Future[RewardResult]
    timeouts: int = 0
    deaths: int = 0

    @property
    def alone(self) -> bool:
        """A last attempt has a process to itself, so that no call fails for a neighbour's fault."""
        return self.timeouts == MAX_TIMEOUTS - 1 or self.deaths == MAX_DEATHS - 1

    def resolve(self, result: RewardResult) -> None:
        if not self.future.done():
            self.future.set_result(replace(result, timeouts=self.timeouts))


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


class RewardPool:
    def __init__(self, spec: RewardSpec, num_workers: int) -> None:
        self._spec, self._size = spec, num_workers
        self._workers: list[_Worker] = []
        self._keepers: list[asyncio.Task[Any]] = []
        self._queue: deque[_Call] = deque()
        self._numbers = itertools.count()
        self._failure: RunError | None = RunError("The reward pool is not running.")
        self.restarts = 0

    @property
    def pids(self) -> list[int]:
        return [worker.child.pid for worker in self._workers]

    async def start(self) -> None:
        """Return once every process has loaded the reward."""
        launches = [asyncio.create_task(self._launch()) for _ in range(self._size)]
        try:
            workers = await asyncio.gather(*launches)
        except BaseException:
            self._keepers = launches
            await self.close()
            raise
        self._failure = None
        self._keepers = [asyncio.create_task(self._keep(worker)) for worker in workers]

    async def score(self, request: RewardRequest) -> RewardResult:
        """A reward's failure is in the result. Only a pool that cannot run at all raises."""
        if self._failure:
            raise self._failure
        self._queue.append(call := _Call(request, asyncio.get_running_loop().create_future()))
        self._dispatch()
        return await call.future

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        self._fail(RunError("The reward pool was closed."))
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
                worker.set_deadline(number, self._spec.timeout_s + PICK_UP_TIMEOUT_S)
                worker.writer.write(frame((number, call.request)))
            self._queue.popleft()

    async def _launch(self) -> _Worker:
        child = Child("verl_ext.rewards.worker")
        try:
            worker = _Worker(child, *await asyncio.open_connection(sock=child.socket))
        except BaseException:
            child.kill()
            raise
        self._workers.append(worker)
        worker.writer.write(frame(self._spec))
        try:
            reply = await asyncio.wait_for(receive(worker.reader), START_TIMEOUT_S)
        except TimeoutError:
            reply = UserError(f"The reward did not load within {START_TIMEOUT_S:g} s. Check what it does on import.")
        except (EOFError, OSError):
            reply = UserError(f"The process that loads the reward died (exit status {worker.stop()}). See its output.")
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
                        return self._fail(self._failure or RunError(f"Cannot replace a scoring process. {error}"))

    async def _read_replies(self, worker: _Worker) -> None:
        while True:
            self._dispatch()
            number, result = await receive(worker.reader)
            if worker.expired:
                return
            if result is None:
                worker.set_deadline(number, self._spec.timeout_s)
            else:
                worker.timers.pop(number).cancel()
                worker.calls.pop(number).resolve(result)

    def _requeue(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        status = worker.stop()
        cause = "missed reward.timeout_s" if worker.expired else f"died with exit status {status}"
        logger.warning("A scoring process %s and is being replaced.", cause)
        for call in reversed(worker.calls.values()):
            call.deaths += not worker.expired
            if call.timeouts == MAX_TIMEOUTS:
                call.resolve(RewardResult(0.0, {"score": 0.0}, timed_out=True))
            elif call.deaths == MAX_DEATHS:
                error = f"The scoring process {cause}, {MAX_DEATHS} times over, on {call.request.where}."
                call.resolve(RewardResult(0.0, {"score": 0.0}, error))
            else:
                self._queue.appendleft(call)
        self._dispatch()


def try_reward(spec: RewardSpec, prompt: Prompt) -> RewardResult:
    """Score a made-up answer that states the truth, so that a broken reward shows before any model loads."""
    response = f"Answer: {prompt.ground_truth}"
    raw_response = f"</think>{response}"  # in case the template opens a thinking block
    request = RewardRequest(prompt, response, response_length=1, truncated=False, seed=0, raw_response=raw_response)

    async def attempt() -> RewardResult:
        pool = RewardPool(spec, 1)
        await pool.start()
        try:
            return await pool.score(request)
        finally:
            await pool.close()

    # A thread, as the caller may be inside an event loop; a daemon, so that Ctrl-C need not wait for a hung reward.
    outcome: Future[RewardResult] = Future()

    def run() -> None:
        try:
            outcome.set_result(asyncio.run(attempt()))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    result = outcome.result()
    if result.timed_out:
        raise UserError(
            f"The reward did not return within {spec.timeout_s:g} s on {request.where}. "
            "Make it faster, or raise reward.timeout_s."
        )
    if result.error:
        raise UserError(
            f"{result.error}\nThe response tried was {request.response!r:.100}; a reward must take any text."
        )
    return result
