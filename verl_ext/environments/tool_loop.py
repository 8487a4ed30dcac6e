"""The tool-calling episode: the model takes turns, and its calls are run, until it answers without a call.

An episode waits for the model's turn, and then for all of that turn's calls, which run in the episode's process. A call
first waits for one of `max_concurrency` slots, which all the episodes of a rollout worker share.
"""

import asyncio
import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match

from verl_ext.core.outages import Failure, pause_before
from verl_ext.core.redaction import without_known_secrets
from verl_ext.core.seeding import derive_seed
from verl_ext.core.task import Task
from verl_ext.core.text import encodable
from verl_ext.data.cells import without_nulls
from verl_ext.data.chat_template import Message
from verl_ext.environments.calls import Call, Schemas
from verl_ext.environments.chat_renderer import ChatRenderer, argument_schemas
from verl_ext.environments.conversation import Conversation, Exchange
from verl_ext.environments.hosting.chat import TurnRequest
from verl_ext.environments.hosting.requests import CallTool, Conclude, Conclusion, Reset, ToolResult
from verl_ext.environments.hosting.sessions import Session
from verl_ext.system.concurrency import together


class ToolLoop:
    """Leads an episode for the user's tools or environment class. A bad call gets an error that the model reads."""

    def __init__(self, renderer: ChatRenderer) -> None:
        self._renderer, self._settings = renderer, renderer.settings
        self._call_slots = asyncio.Semaphore(self._settings.max_concurrency)
        self._kinds = {tool.name: tool.kind for tool in self._settings.tools}
        """Each tool is a `plain` or `async` function, a verl tool `class`, or a `method` of the environment."""

    async def run(self, task: Task, conversation: Conversation, session: Session) -> Conclusion:
        messages = await self._first_messages(task, session)
        results: list[ToolResult] = []
        rounds = 0  # of tool results, which verl calls user turns
        while (exchange := await conversation.ask(TurnRequest(messages))) and exchange.calls:
            is_out_of_rounds = rounds > 0 and rounds == self._settings.max_user_turns  # 0 and None set no limit
            if not conversation.has_room_after(exchange):
                conversation.limit = "length"
            elif not conversation.has_turns_left or is_out_of_rounds:
                conversation.limit = "max_turns"
            if conversation.limit:
                break
            turn_results = await self._run_calls(task, exchange, session)
            results += turn_results
            rounds += 1
            messages = list(exchange.messages)
            for (call_id, call), result in zip(exchange.calls, turn_results, strict=True):
                messages.append(self._result_message(call_id, call, result.text))
                if result.mistake:
                    conversation.mistakes[call_id] = result.mistake
        conclusion = await session.call(Conclude(), "get_reward()") if session.is_open else Conclusion()
        facts = {
            "tool_rewards": [result.reward for result in results],
            "tool_metrics": [result.metrics for result in results],
        }
        return replace(conclusion, facts=conclusion.facts | facts)

    def _result_message(self, call_id: str, call: Call, text: str) -> Message:
        text = self._renderer.escape_special_tokens(
            shortened(text, self._settings.max_tool_response_length, self._settings.tool_response_truncate_side)
        )
        name = {"name": call.name} if call.name in self._kinds else {}
        return {"role": "tool", "content": encodable(text), "tool_call_id": call_id} | name

    async def _first_messages(self, task: Task, session: Session) -> list[Message]:
        """Return the prompt, with the text that the environment's `reset` adds to it."""
        if not self._settings.toolbox.environment:
            return task.messages
        await session.open()
        async with self._call_slots:
            text = await session.call(Reset(task.row), "reset()")
        messages = copy.deepcopy(task.messages)
        if text:
            last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
            last["content"] += self._renderer.escape_special_tokens(text)
        return messages

    async def _run_calls(self, task: Task, exchange: Exchange, session: Session) -> list[ToolResult]:
        """Return a result for each call of a turn. The calls run concurrently if all are async, else in order."""
        schemas = argument_schemas(task.tools)
        calls = [call for _, call in exchange.calls]
        refusals = [self._refusal(number, call, schemas) for number, call in enumerate(calls)]
        if not all(refusals):
            await session.open()

        async def result(number: int) -> ToolResult:
            call = calls[number]
            is_class = self._kinds.get(call.name) == "class"
            request = CallTool(
                name=call.name,
                arguments=call.arguments,
                seed=derive_seed(exchange.turn.seed, "tool", number),
                messages=exchange.messages if is_class else [],
                tools_kwargs=without_nulls(task.extra_info.get("tools_kwargs") or {}) if is_class else {},
            )
            return refusals[number] or await self._call_tool(request, session)

        if all(self._kinds.get(call.name) in ("async", "class", None) for call in calls):  # None: refused as unknown
            return await together(map(result, range(len(calls))))
        return [await result(number) for number in range(len(calls))]

    def _refusal(self, number: int, call: Call, schemas: Schemas) -> ToolResult | None:
        """Return the error for the model if the call, which has this `number` in its turn, cannot be run."""
        max_calls = self._settings.max_parallel_calls
        if max_calls and number >= max_calls:
            return _mistake("surplus", f"at most {max_calls} call(s) run in one turn")
        if call.mistake:
            return _mistake(call.mistake, call.problem)
        if call.name not in schemas or call.name not in self._kinds:
            return _mistake("unknown_tool", f"there is no tool '{call.name:.80}'. The tools are: {', '.join(schemas)}")
        schema = schemas[call.name]
        if self._kinds[call.name] == "class":  # verl's tool classes convert their arguments' types themselves.
            schema = {"required": schema.get("required") or []}
        if problem := _argument_problem(call.arguments, schema):
            return _mistake("wrong_arguments", f"wrong arguments for '{call.name}': {problem:.300}")
        return None

    async def _call_tool(self, request: CallTool, session: Session) -> ToolResult:
        """Run one call, and repeat it after a retryable failure.

        If the process is dead or stuck, or an environment's method may have half changed its state, the failure is
        raised instead, so that the whole episode is repeated.
        """
        while True:
            try:
                async with self._call_slots:
                    result = await session.call(request, f"The tool '{request.name}'")
                return replace(result, text=without_known_secrets(result.text)) if result.mistake else result
            except Failure as failure:
                if not failure.retryable or not session.is_intact or self._kinds[request.name] == "method":
                    raise
                if session.retries[request.seed] == self._settings.max_retries:
                    raise replace(failure, retryable=False) from None
                session.retries[request.seed] += 1
                await asyncio.sleep(pause_before(session.retries[request.seed], failure.retry_after_s))


def shortened(text: str, length: int | None, side: str) -> str:
    """Cut a text down to `length` characters, and mark the cut. `side` is the part that is removed."""
    if length is None or len(text) <= length:
        return text
    if side == "left":
        return f"(truncated)...{text[-length:]}"
    if side == "right":
        return f"{text[:length]}...(truncated)"
    return f"{text[: length // 2]}...(truncated)...{text[len(text) - length // 2 :]}"


def _mistake(kind: str, problem: str) -> ToolResult:
    return ToolResult(f"Error: {problem}.", mistake=kind)


def _argument_problem(arguments: dict[str, Any], schema: dict[str, Any]) -> str | None:
    # transformers writes an optional type as `nullable`, which JSON Schema does not know.
    properties: dict[str, Any] = {
        name: {} if parameter.get("nullable") and arguments.get(name) is None else parameter
        for name, parameter in (schema.get("properties") or {}).items()
    }
    with suppress(SchemaError):  # A hand-written schema may name types that JSON Schema lacks.
        Draft202012Validator.check_schema(schema)
        if error := best_match(Draft202012Validator(schema | {"properties": properties}).iter_errors(arguments)):
            return f"{error.path[0]}: {error.message}" if error.path else error.message
    return None
