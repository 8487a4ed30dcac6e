"""A user's function leads the episode, through `chat` or through the endpoint.

The rollout worker waits for the function, which runs in the episode's process. The function in turn waits for the
worker whenever it asks for a turn. `_TurnSampler` samples each turn in a task, and times the function in between.
"""

import asyncio
import re
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from verl_ext.core.content import chat_block, in_blocks, is_image
from verl_ext.core.outages import Failure
from verl_ext.core.seeding import derive_seed
from verl_ext.core.task import Task
from verl_ext.data.cells import BadRow
from verl_ext.data.messages import as_message
from verl_ext.data.routing import is_schema
from verl_ext.environments.conversation import DEFAULT_MAX_TURNS, Conversation
from verl_ext.environments.endpoint import Endpoint
from verl_ext.environments.exchange import Exchange
from verl_ext.environments.hosting.chat import AgentTask, TurnRequest, TurnResult
from verl_ext.environments.hosting.requests import RunFunction
from verl_ext.environments.hosting.sessions import Session
from verl_ext.system.activity import bounded_waits
from verl_ext.tools.base import Conclusion

_WHO = "The episode function"
_AGENTS_OWN_LIMIT = re.compile(r"^[\w.]*\b(MaxTurnsExceeded|GraphRecursionError)\b", re.MULTILINE)
"""The line of a traceback with which openai-agents or LangGraph ends at its own limit on turns."""


class EpisodeFunction:
    """Runs the user's episode function in the episode's process, and samples the turns that it asks for."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def run(self, task: Task, conversation: Conversation, session: Session) -> Conclusion:
        await session.open()
        turns = _TurnSampler(conversation, session)
        episode_seed = derive_seed(session.seed, "task") % 2**32
        messages = in_blocks(task.messages, task.images, chat_block)
        agent_task = AgentTask(task.row, task.ground_truth, session.setup_seed % 2**32, messages, episode_seed)
        session.on_request = turns.for_chat
        try:
            with self._endpoint.serving(turns.for_endpoint) as key:
                conclusion = await turns.run_function(RunFunction(agent_task, self._endpoint.url, key))
        except Failure as failure:
            if _AGENTS_OWN_LIMIT.search(failure.message):
                conversation.limit = "max_turns"
            # Agent libraries raise on a reply that they cannot use. Like a limit, that must not stop the run.
            is_models_doing = bool(conversation.limit) or conversation.ends_with_faulty_reply
            raise replace(failure, at_limit=is_models_doing and not failure.nondeterministic) from None
        return await _with_marks(conclusion, conversation)


class _TurnSampler:
    """Samples the turns that one call of the function asks for, and enforces its deadline.

    The deadline runs only while no turn is being sampled, and starts again after each.
    """

    def __init__(self, conversation: Conversation, session: Session) -> None:
        self._conversation, self._session = conversation, session
        self._refusals = 0
        """The turns refused at a limit or as invalid. Counting them ends a function that would ask forever."""
        self._sampling: set[asyncio.Task[Any]] = set()
        self._changed = asyncio.Event()
        self._error: BaseException | None = None
        """An engine's error, or `CancelledError` once the function has ended. No turn starts after it is set."""

    async def run_function(self, request: RunFunction) -> Conclusion:
        """Start the function, and serve its turns until it returns, fails or misses its deadline."""
        running = asyncio.create_task(self._session.call(request, _WHO, has_deadline=False))
        running.add_done_callback(lambda _: self._changed.set())
        try:
            while not running.done() and not self._error:
                if self._refusals > DEFAULT_MAX_TURNS:
                    raise Failure(
                        f"{_WHO} kept asking for turns that were refused.", retryable=False, nondeterministic=False
                    )
                await self._next_change()
            has_failed = running.done() and running.exception()
            if self._sampling and not self._error and (has_failed or not self._conversation.has_delivered_turn):
                # The client may have timed out on a long answer. Finish the turn, so that it is trained on.
                await asyncio.wait(self._sampling)
            if self._error:
                raise self._error
            return running.result()
        finally:
            self._error = self._error or asyncio.CancelledError()
            for task in (running, *self._sampling):
                task.cancel()
            await asyncio.wait([running, *self._sampling])

    async def for_chat(self, request: TurnRequest) -> TurnResult | str:
        """Answer `chat.generate`. A string is the message of the error that it should raise."""
        try:
            exchange = await self._sample(await self._checked(request), in_order=True, parses_calls=True)
        except BadRow as error:
            return f"chat.generate(): {error}"
        if not exchange:
            return TurnResult()
        return TurnResult(exchange.reply, in_blocks(exchange.messages, self._conversation.images, chat_block))

    async def for_endpoint(self, request: TurnRequest, count: int) -> list[Exchange | None]:
        """Sample `count` choices. Their images are read once beforehand, so that the choices begin in their order."""
        request = await self._checked(request)
        parses_calls = bool(request.tools) and request.rules.max_calls != 0
        choices = (self._sample(request, in_order=False, parses_calls=parses_calls) for _ in range(count))
        return await asyncio.gather(*choices)

    async def _checked(self, request: TurnRequest) -> TurnRequest:
        """Return the request with its messages in standard form, or raise `BadRow` if a field is invalid."""
        _check_fields(request)
        messages, images = await self._conversation.renderer.image_reader.read_messages(request.messages)
        filled = [
            message | {"content": message.get("content") or ""} if isinstance(message, dict) else message
            for message in messages
        ]
        return replace(request, messages=[as_message(message, "messages") for message in filled], images=images)

    async def _next_change(self) -> None:
        """Wait until the function ends, or a turn starts or finishes."""
        is_function_time = not self._sampling  # Otherwise the function is waiting for us.
        began = time.monotonic()
        self._changed.clear()
        deadline_s = self._session.timeout_s if is_function_time else None
        try:
            with bounded_waits if deadline_s else nullcontext():
                await asyncio.wait_for(self._changed.wait(), deadline_s)
        except TimeoutError:
            raise self._session.timeout_failure(_WHO) from None
        finally:
            if is_function_time:
                self._session.seconds += time.monotonic() - began

    async def _sample(self, request: TurnRequest, in_order: bool, parses_calls: bool) -> Exchange | None:
        """Sample a turn, or return None past a limit of the episode.

        Raises `BadRow` if the request is invalid. If the episode ends first, this is cancelled.
        """
        if self._error:
            raise asyncio.CancelledError
        if request.tools:
            self._conversation.renderer.warn_of_lost_tools(request.tools)
        task = asyncio.create_task(self._conversation.ask(request, in_order, parses_calls))
        self._sampling.add(task)
        task.add_done_callback(self._on_sampled)
        self._changed.set()
        await asyncio.wait([task])
        if task.cancelled() or _engine_error(task) is not None:
            raise asyncio.CancelledError
        return task.result()

    def _on_sampled(self, task: asyncio.Task[Any]) -> None:
        self._sampling.discard(task)
        if not task.cancelled():
            if task.exception() or task.result() is None:
                self._refusals += 1
            self._error = self._error or _engine_error(task)
        self._changed.set()


def _engine_error(task: asyncio.Task[Any]) -> BaseException | None:
    """Return a finished turn's error, unless a bad request caused it. The function must not see or be blamed for it."""
    error = task.exception()
    return None if isinstance(error, BadRow) else error


async def _with_marks(conclusion: Conclusion, conversation: Conversation) -> Conclusion:
    """Take the images out of the function's last `chat.messages`, which the reward gets."""
    messages = conclusion.messages or []
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    if not any(is_image(block) for content in contents if isinstance(content, list) for block in content):
        return conclusion
    try:
        messages, images = await conversation.renderer.image_reader.read_messages(messages)
    except BadRow:  # The model cannot have seen these messages, so the reward gets those of its last turn.
        return replace(conclusion, messages=None)
    conversation.images |= images
    return replace(conclusion, messages=messages)


def _check_fields(request: TurnRequest) -> None:
    if not request.messages or not isinstance(request.messages, list):
        raise BadRow("'messages' must be a list with at least one message.")
    if not (isinstance(request.tools, list | None) and all(map(is_schema, request.tools or ()))):
        raise BadRow("'tools' must be a list of JSON schemas of functions.")
    if request.max_tokens is not None and not (isinstance(request.max_tokens, int) and request.max_tokens > 0):
        raise BadRow("'max_tokens' must be a whole number above 0.")
    if not all(isinstance(stop, str) and stop for stop in request.stop):
        raise BadRow("'stop' must be text, or a list of texts, and none may be empty.")
