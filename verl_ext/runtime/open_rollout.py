"""A partial rollout, as the driver sees it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from verl_ext.core.errors import WorkerLost
from verl_ext.core.progress import OpenDraw
from verl_ext.core.summaries import Aborted, Attempt, Group, Unfinished
from verl_ext.core.task import Task
from verl_ext.runtime.base import Worker
from verl_ext.runtime.replicas import Replicas

if TYPE_CHECKING:
    from verl_ext.rollout.worker import RolloutWorker

_Result = Group | Unfinished | Aborted | None
_Call = Callable[["RolloutWorker", int], Coroutine[Any, Any, _Result]]
"""A call to a rollout worker, which gets the attempt's ticket."""


class OpenRollout:
    """The replay buffer's `Rollout`. It stays on one replica, and begins there again if that one's worker is lost.

    A new attempt gets the answers that were saved at the last step's end. The rest were sampled by the weights that the
    engines still have, and so come out the same again.
    """

    row: int

    def __init__(self, replicas: Replicas, load_task: Callable[[], Awaitable[Task]], restored: OpenDraw | None) -> None:
        self._replicas, self._settings, self._load_task = replicas, replicas.settings, load_task
        self.answers_key = restored.key if restored else None
        self._replica = replicas.open_tokens.index(min(replicas.open_tokens))
        self._rounds, self._open_tokens = restored.rounds if restored else 0, 0
        self._note_open(self._settings.training.size)
        self._has_ended = False
        self._task: Task | None = None
        self._opened: tuple[Worker[RolloutWorker], Attempt] | None = None
        self._call: asyncio.Task[_Result] | None = None

    async def advance(self, rounds: int) -> Group | None:
        result = await self._call_worker(rounds, lambda worker, ticket: worker.advance(ticket, rounds))
        if isinstance(result, Unfinished):
            self._note_open(result.episodes)
            return None
        self._note_saved()
        self._end()
        return result

    async def save(self, rounds: int) -> None:
        await self._call_worker(rounds, lambda worker, ticket: worker.save(ticket, rounds))
        self._note_saved()

    async def abort(self) -> None:
        if self._has_ended:
            return
        self._end()
        if not (self._opened and self._call):
            return
        worker, attempt = self._opened
        with suppress(WorkerLost):
            await worker.call.abort(attempt.ticket)
            while not self._call.done():  # repeat the abort, since it may reach the worker before the call does
                await asyncio.wait([self._call], timeout=1)
                await worker.call.abort(attempt.ticket)
        with suppress(Exception):  # the attempt's error no longer matters
            await self._call
        await self._replicas.clear(self._unreturned_keys(attempt))

    async def _call_worker(self, rounds: int, call: _Call) -> Group | Unfinished | None:
        replicas, replica = self._replicas, self._replica
        task = self._task = self._task or await self._load_task()
        self.row, self._rounds = task.row_index, rounds
        while True:
            worker = await replicas.worker_of(replica)
            if self._opened and self._opened[0] is not worker:
                replicas.waste["draws_redone"] += 1
                await replicas.clear(self._unreturned_keys(self._opened[1]))
                self._opened = None
            is_new = self._opened is None
            if self._opened is None:
                self._opened = worker, replicas.new_attempt(transcribe=self._settings.trainer.dumped_groups > 0)
            self._call = asyncio.create_task(self._send(worker, task, self._opened[1], is_new, call))
            try:
                with replicas.generating():
                    result = await asyncio.shield(self._call)  # `abort` must be able to wait for its end
                if isinstance(result, Aborted):
                    raise WorkerLost(f"{worker.name} was closed.")
                return result
            except WorkerLost as error:
                await asyncio.shield(replicas.replace(replica, worker, error))

    async def _send(
        self, worker: "Worker[RolloutWorker]", task: Task, attempt: Attempt, is_new: bool, call: _Call
    ) -> _Result:
        if is_new:
            await worker.call.open(task, attempt, self.answers_key)
        return await call(worker.call, attempt.ticket)

    def _note_saved(self) -> None:
        assert self._opened
        self.answers_key = self._opened[1].answers_key(self._rounds)

    def _unreturned_keys(self, attempt: Attempt) -> list[str]:
        """Return the keys that the attempt's last call may have written, and of which the buffer knows nothing."""
        keys = [*self._replicas.keys_of(attempt), attempt.answers_key(self._rounds)]
        return [key for key in keys if key != self.answers_key]

    def _note_open(self, episodes: int) -> None:
        """Update the replica's load. Each round waits for the slowest replica, which has the most tokens cached."""
        settings = self._settings
        expected_length = self._rounds * settings.partial_tokens + settings.training.sampling.max_tokens // 3 + 1
        self._replicas.open_tokens[self._replica] += episodes * expected_length - self._open_tokens
        self._open_tokens = episodes * expected_length

    def _end(self) -> None:
        self._note_open(episodes=0)
        self._has_ended = True
