"""A user's function leads the episode, through `chat` or through the endpoint."""

import asyncio
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from verl_ext.core.outages import Failure
from verl_ext.core.seeding import derive_seed
from verl_ext.core.task import Task
from verl_ext.data.casting import is_schema
from verl_ext.data.cells import BadRow
from verl_ext.data.messages import as_message
from verl_ext.environments.conversation import MOST_TURNS, Conversation, Exchange
from verl_ext.environments.endpoint import Endpoint
from verl_ext.environments.hosting.chat import AgentTask, Answer, Question
from verl_ext.environments.hosting.requests import Conclusion, Play
from verl_ext.environments.hosting.sessions import Session
from verl_ext.system.activity import bounded_waits

_WHO = "The episode function"


class EpisodeFunction:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def run(self, task: Task, conversation: Conversation, session: Session) -> Conclusion:
        await session.open()
        turns = _Turns(conversation, session)
        episode_seed = derive_seed(session.seed, "task") % 2**32
        own = AgentTask(task.row, task.ground_truth, session.setup_seed % 2**32, task.messages, episode_seed)
        session.on_request = turns.for_chat
        try:
            with self._endpoint.serving(turns.for_endpoint) as key:
                return await turns.during(Play(own, self._endpoint.url, key))
        except Failure as failure:
            raise replace(failure, at_limit=bool(conversation.limit) and not failure.by_chance) from None


class _Turns:
    """Samples what the function asks for. Its deadline runs only while no turn is being sampled."""

    def __init__(self, conversation: Conversation, session: Session) -> None:
        self._conversation, self._session, self._refusals = conversation, session, 0
        self._sampling: set[asyncio.Task[Any]] = set()
        self._changed = asyncio.Event()
        self._error: BaseException | None = None

    async def during(self, play: Play) -> Conclusion:
        playing = asyncio.create_task(self._session.call(play, _WHO, has_deadline=False))
        playing.add_done_callback(lambda _: self._changed.set())
        try:
            while not playing.done() and not self._error:
                if self._refusals > MOST_TURNS:
                    raise Failure(f"{_WHO} kept asking for turns that were refused.", may_pass=False, by_chance=False)
                await self._next_change()
            has_failed = playing.done() and playing.exception()
            if self._sampling and not self._error and (has_failed or not self._conversation.has_delivered_turn):
                await asyncio.wait(self._sampling)  # or an answer that outlasts its client's patience would escape
            if self._error:
                raise self._error
            return playing.result()
        finally:
            self._error = self._error or asyncio.CancelledError()
            for task in (playing, *self._sampling):
                task.cancel()
            await asyncio.wait([playing, *self._sampling])

    async def for_chat(self, question: Question) -> Answer | str:
        try:
            exchange = await self._sample(question, in_order=True, reads_calls=True)
        except BadRow as error:
            return f"chat.generate(): {error}"
        return Answer(exchange.reply, exchange.messages) if exchange else Answer()

    async def for_endpoint(self, question: Question) -> Exchange | None:
        return await self._sample(question, in_order=False, reads_calls=bool(question.tools))

    async def _next_change(self) -> None:
        is_own_time, began = not self._sampling, time.monotonic()
        self._changed.clear()
        deadline_s = self._session.timeout_s if is_own_time else None
        try:
            with bounded_waits if deadline_s else nullcontext():
                await asyncio.wait_for(self._changed.wait(), deadline_s)
        except TimeoutError:
            raise self._session.timeout_failure(_WHO) from None
        finally:
            self._session.seconds += time.monotonic() - began if is_own_time else 0

    async def _sample(self, question: Question, in_order: bool, reads_calls: bool) -> Exchange | None:
        """Raises `BadRow` for a question that is at fault. If the episode ends first, this is cancelled."""
        if self._error:
            raise asyncio.CancelledError
        self._sampling.add(
            task := asyncio.create_task(self._conversation.ask(_checked(question), in_order, reads_calls))
        )
        task.add_done_callback(self._note)
        self._changed.set()
        await asyncio.wait([task])
        if task.cancelled() or not isinstance(task.exception(), BadRow | None):
            raise asyncio.CancelledError
        return task.result()

    def _note(self, task: asyncio.Task[Any]) -> None:
        self._sampling.discard(task)
        if not task.cancelled():
            self._refusals += bool(task.exception() or task.result() is None)
            if not isinstance(task.exception(), BadRow | None):  # the engine's, which must not pass for the function's
                self._error = self._error or task.exception()
        self._changed.set()


def _checked(question: Question) -> Question:
    if not question.messages or not isinstance(question.messages, list):
        raise BadRow("'messages' must be a list with at least one message.")
    if not (isinstance(question.tools, list | None) and all(map(is_schema, question.tools or ()))):
        raise BadRow("'tools' must be a list of JSON schemas of functions.")
    if question.max_tokens is not None and not (isinstance(question.max_tokens, int) and question.max_tokens > 0):
        raise BadRow("'max_tokens' must be a whole number above 0.")
    if not all(isinstance(stop, str) and stop for stop in question.stop):
        raise BadRow("'stop' must be text, or a list of texts, and none may be empty.")
    filled = [
        own | {"content": own.get("content") or ""} if isinstance(own, dict) else own for own in question.messages
    ]
    return replace(question, messages=[as_message(own, "messages") for own in filled])
