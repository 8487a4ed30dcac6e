"""The model calls tools until it answers without one."""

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
from verl_ext.environments.calls import Call
from verl_ext.environments.conversation import Conversation, Exchange
from verl_ext.environments.dialect import Dialect, argument_schemas
from verl_ext.environments.hosting.chat import Question
from verl_ext.environments.hosting.requests import Conclude, Conclusion, Reset, Result, Use
from verl_ext.environments.hosting.sessions import Session
from verl_ext.system.concurrency import together


class ToolLoop:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._settings = dialect, dialect.settings
        self._running = asyncio.Semaphore(self._settings.max_concurrency)
        self._kinds = {tool.name: tool.kind for tool in self._settings.tools}

    async def run(self, task: Task, conversation: Conversation, session: Session) -> Conclusion:
        messages, results, rounds = await self._opening(task, session), list[Result](), 0
        while (exchange := await conversation.ask(Question(messages))) and exchange.calls:
            if not conversation.has_room_after(exchange):
                conversation.limit = "length"
            elif not conversation.has_turns_left or 0 < rounds == self._settings.max_user_turns:
                conversation.limit = "max_turns"
            if conversation.limit:
                break
            own = await self._results(task, exchange, session)
            messages, results, rounds = list(exchange.messages), results + own, rounds + 1
            for (call_id, call), result in zip(exchange.calls, own, strict=True):
                messages.append(self.result_message(call_id, call, result.text))
                conversation.mistakes |= {call_id: result.mistake} if result.mistake else {}
        conclusion = await session.call(Conclude(), "get_reward()") if session.is_open else Conclusion()
        facts = {"tool_rewards": [own.reward for own in results], "tool_metrics": [own.metrics for own in results]}
        return replace(conclusion, facts=conclusion.facts | facts)

    def result_message(self, call_id: str, call: Call, text: str) -> Message:
        text = self._dialect.defused(
            shortened(text, self._settings.max_tool_response_length, self._settings.tool_response_truncate_side)
        )
        name = {"name": call.name} if call.name in self._kinds else {}
        return {"role": "tool", "content": encodable(text), "tool_call_id": call_id} | name

    async def _opening(self, task: Task, session: Session) -> list[Message]:
        if not self._settings.toolbox.environment:
            return task.messages
        await session.open()
        async with self._running:
            text = await session.call(Reset(task.row), "reset()")
        messages = copy.deepcopy(task.messages)
        if text:
            last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
            last["content"] += self._dialect.defused(text)
        return messages

    async def _results(self, task: Task, exchange: Exchange, session: Session) -> list[Result]:
        schemas, most = argument_schemas(task.tools), self._settings.max_parallel_calls
        refusals = [
            _mistake("surplus", f"at most {most} call(s) run in one turn") if most and number >= most else None
            for number in range(len(exchange.calls))
        ]
        calls = [call for _, call in exchange.calls]
        refusals = [own or self._refusal(call, schemas) for call, own in zip(calls, refusals, strict=True)]
        if not all(refusals):
            await session.open()

        async def result(number: int) -> Result:
            call, is_class = calls[number], self._kinds.get(calls[number].name) == "class"
            use = Use(
                name=call.name,
                arguments=call.arguments,
                seed=derive_seed(exchange.turn.seed, "tool", number),
                messages=exchange.messages if is_class else [],
                tools_kwargs=without_nulls(task.extra_info.get("tools_kwargs") or {}) if is_class else {},
            )
            return refusals[number] or await self._use(use, session)

        if all(self._kinds.get(call.name) in ("async", "class", None) for call in calls):
            return await together(map(result, range(len(calls))))
        return [await result(number) for number in range(len(calls))]

    def _refusal(self, call: Call, schemas: dict[str, dict[str, Any]]) -> Result | None:
        if call.mistake:
            return _mistake(call.mistake, call.problem)
        if call.name not in schemas or call.name not in self._kinds:
            return _mistake("unknown_tool", f"there is no tool '{call.name:.80}'. The tools are: {', '.join(schemas)}")
        schema = schemas[call.name]
        if self._kinds[call.name] == "class":  # which, in verl, convert what they get
            schema = {"required": schema.get("required") or []}
        if problem := _argument_problem(call.arguments, schema):
            return _mistake("wrong_arguments", f"wrong arguments for '{call.name}': {problem:.300}")
        return None

    async def _use(self, use: Use, session: Session) -> Result:
        """After an outage the call is repeated. Where state may be lost or half changed, the whole episode is."""
        while True:
            try:
                async with self._running:
                    result = await session.call(use, f"The tool '{use.name}'")
                return replace(result, text=without_known_secrets(result.text)) if result.mistake else result
            except Failure as failure:
                if not failure.may_pass or not session.is_intact or self._kinds[use.name] == "method":
                    raise
                if session.retries[use.seed] == self._settings.max_retries:
                    raise replace(failure, may_pass=False) from None
                session.retries[use.seed] += 1
                await asyncio.sleep(pause_before(session.retries[use.seed], failure.retry_after_s))


def shortened(text: str, length: int | None, side: str) -> str:
    if length is None or len(text) <= length:
        return text
    if side == "left":
        return f"(truncated)...{text[-length:]}"
    if side == "right":
        return f"{text[:length]}...(truncated)"
    return f"{text[: length // 2]}...(truncated)...{text[len(text) - length // 2 :]}"


def _mistake(kind: str, problem: str) -> Result:
    return Result(f"Error: {problem}.", mistake=kind)


def _argument_problem(arguments: dict[str, Any], schema: dict[str, Any]) -> str | None:
    # transformers writes an optional type as `nullable`, which JSON Schema does not know.
    properties: dict[str, Any] = {
        name: {} if own.get("nullable") and arguments.get(name) is None else own
        for name, own in (schema.get("properties") or {}).items()
    }
    with suppress(SchemaError):  # a schema that was written by hand may name types of its own
        Draft202012Validator.check_schema(schema)
        if error := best_match(Draft202012Validator(schema | {"properties": properties}).iter_errors(arguments)):
            return f"{error.path[0]}: {error.message}" if error.path else error.message
    return None
