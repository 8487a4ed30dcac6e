"""The tool-calling episode: the model takes turns, and its calls are run, until it answers without a call.

An episode waits for the model's turn, and then for all of that turn's calls, which `episode_tools.py` runs.
"""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from verl_ext.core.content import Parts, images_among, marked, with_texts_joined
from verl_ext.core.images import BadImage, Image, Images
from verl_ext.core.seeding import derive_seed
from verl_ext.core.task import Task
from verl_ext.core.text import encodable
from verl_ext.data.cells import without_nulls
from verl_ext.data.chat_template import Message
from verl_ext.environments.calls import Call, Schemas
from verl_ext.environments.chat_renderer import ChatRenderer, argument_schemas
from verl_ext.environments.conversation import Conversation, Exchange
from verl_ext.environments.episode_tools import EpisodeTools
from verl_ext.environments.hosting.chat import TurnRequest
from verl_ext.system.concurrency import together
from verl_ext.tools.base import CallTool, Conclusion, ToolResult, lasting_failure, tool_error


class ToolLoop:
    """Leads an episode in which the model may call tools. A bad call gets an error that the model reads."""

    def __init__(self, renderer: ChatRenderer) -> None:
        self._renderer, self._settings = renderer, renderer.settings

    async def run(self, task: Task, conversation: Conversation, tools: EpisodeTools) -> Conclusion:
        messages, images = await self._first_messages(task, tools)
        prompt_length = len(messages) - (messages[-1]["role"] == "assistant")  # The first reply continues a prefill.
        results: list[ToolResult] = []
        tool_lists = {}
        rounds = 0  # of tool results, which verl calls user turns
        while exchange := await conversation.ask(TurnRequest(messages, images=images)):
            messages = list(exchange.messages)
            if not exchange.calls:
                break
            is_out_of_rounds = rounds > 0 and rounds == self._settings.max_user_turns  # 0 and None set no limit
            if not conversation.has_room_after(exchange):
                conversation.limit = "length"
            elif not conversation.has_turns_left or is_out_of_rounds:
                conversation.limit = "max_turns"
            if conversation.limit:
                break
            turn_results = await self._run_calls(task, exchange, tools, conversation.images)
            results += turn_results
            rounds += 1
            for (call_id, call), result in zip(exchange.calls, turn_results, strict=True):
                messages.append(self._result_message(call_id, call, result, tools))
                images |= {image.digest: image for image in images_among(result.parts)}
                if result.as_list is not None:
                    tool_lists[call_id] = result.as_list
                if result.mistake:
                    conversation.mistakes[call_id] = result.mistake
            if any(result.ends_episode for result in turn_results):
                break
        conclusion = await tools.conclude(messages[prompt_length:])
        facts = {
            "tool_rewards": [result.reward for result in results],
            "tool_metrics": [result.metrics for result in results],
        }
        return replace(conclusion, facts=conclusion.facts | facts, tool_lists=tool_lists)

    def _result_message(self, call_id: str, call: Call, result: ToolResult, tools: EpisodeTools) -> Message:
        length, side = self._settings.max_tool_response_length, self._settings.tool_response_truncate_side
        content = self._content(with_shortened_text(result.parts or [result.text], length, side))
        name = {"name": call.name} if call.name in tools.kinds else {}
        return {"role": "tool", "content": content, "tool_call_id": call_id} | name

    def _content(self, parts: Parts) -> str:
        """Return a tool's parts as a message's content, in which no text can end a turn or stand for an image."""
        escape = self._renderer.escape_special_tokens
        parts = [encodable(escape(part)) if isinstance(part, str) else part for part in with_texts_joined(parts)]
        return marked(parts) if self._renderer.image_reader.reads_images else "".join(map(str, parts))

    async def _first_messages(self, task: Task, tools: EpisodeTools) -> tuple[list[Message], dict[str, Image]]:
        """Return the prompt, with what the environment's `reset` adds to it, and the images of that addition."""
        messages = copy.deepcopy(task.messages)
        if not (addition := await tools.reset()):
            return messages, {}
        try:
            result = ToolResult(addition) if isinstance(addition, str) else await self._checked(addition, "reset()")
        except BadImage as error:
            raise lasting_failure(f"The image that reset() returned cannot be used: {error}") from None
        last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
        last["content"] += self._content(result.parts or [result.text])
        return messages, {image.digest: image for image in images_among(result.parts)}

    async def _checked(self, result: ToolResult, who: str) -> ToolResult:
        """Return the result as the model can read it. Raises `BadImage` if one of its images cannot be used."""
        reader = self._renderer.image_reader
        if not result.parts:
            return result
        if reader.reads_images:
            await reader.check(images_among(result.parts))
            return result
        if result.needs_images:
            raise lasting_failure(f"{who} returned an image, but {reader.why_not}")
        reader.warn_of_unread_images(who)
        return replace(result, parts=())

    async def _run_calls(self, task: Task, exchange: Exchange, tools: EpisodeTools, images: Images) -> list[ToolResult]:
        """Return a result for each call of a turn. The calls run concurrently if all are async, else in order."""
        schemas = argument_schemas(task.tools)
        calls = [call for _, call in exchange.calls]
        refusals = [self._refusal(number, call, schemas, tools) for number, call in enumerate(calls)]
        for call, refusal in zip(calls, refusals, strict=True):
            if not refusal:
                await tools.prepare(call.name)

        async def result(number: int) -> ToolResult:
            call = calls[number]
            is_class = tools.kinds.get(call.name) == "class"
            request = CallTool(
                name=call.name,
                arguments=call.arguments,
                seed=derive_seed(exchange.turn.seed, "tool", number),
                messages=exchange.messages if is_class else [],
                tools_kwargs=without_nulls(task.extra_info.get("tools_kwargs") or {}) if is_class else {},
                images=images if is_class else {},
            )
            returned = refusals[number] or await tools.call(request)
            try:
                return await self._checked(returned, f"The tool '{call.name}'")
            except BadImage as error:
                failed = tool_error(call.name, f"its image cannot be used: {error}")
                return replace(returned, text=failed.text, mistake=failed.mistake, parts=())

        if all(tools.kinds.get(call.name) in ("async", "class", None) for call in calls):  # None: refused as unknown
            return await together(map(result, range(len(calls))))
        return [await result(number) for number in range(len(calls))]

    def _refusal(self, number: int, call: Call, schemas: Schemas, tools: EpisodeTools) -> ToolResult | None:
        """Return the error for the model if the call, which has this `number` in its turn, cannot be run."""
        max_calls = self._settings.max_parallel_calls
        if max_calls and number >= max_calls:
            return _mistake("surplus", f"at most {max_calls} call(s) run in one turn")
        if call.mistake:
            return _mistake(call.mistake, call.problem)
        if call.name not in schemas or call.name not in tools.kinds:
            return _mistake("unknown_tool", f"there is no tool '{call.name:.80}'. The tools are: {', '.join(schemas)}")
        schema = schemas[call.name]
        if tools.kinds[call.name] == "class":  # verl's tool classes convert their arguments' types themselves.
            schema = {"required": schema.get("required") or []}
        if problem := _argument_problem(call.arguments, schema):
            return _mistake("wrong_arguments", f"wrong arguments for '{call.name}': {problem:.300}")
        return None


def shortened(text: str, length: int | None, side: str) -> str:
    """Cut a text down to `length` characters, and mark the cut. `side` is the part that is removed."""
    if length is None or len(text) <= length:
        return text
    if side == "left":
        return f"(truncated)...{text[-length:]}"
    if side == "right":
        return f"{text[:length]}...(truncated)"
    return f"{text[: length // 2]}...(truncated)...{text[len(text) - length // 2 :]}"


def with_shortened_text(parts: Parts, length: int | None, side: str) -> Parts:
    """Shorten the parts' text as a whole. Images take no characters, and one from the removed text stays at the cut."""
    text = "".join(part for part in parts if isinstance(part, str))
    if length is None or len(text) <= length:
        return parts
    short = shortened(text, length, side)
    head, tail = {"left": (0, length), "right": (length, 0)}.get(side, (length // 2, length // 2))
    kept: list[str | Image] = []
    position = start = 0  # in `text`, and in `short`
    for part in parts:
        if isinstance(part, str):
            position += len(part)
            continue
        rest = len(text) - position
        place = len(short) - rest if rest <= tail else min(position, head)
        kept += [short[start:place], part]
        start = place
    return [*kept, short[start:]]


def _mistake(kind: str, problem: str) -> ToolResult:
    return ToolResult(f"Error: {problem}.", mistake=kind)


def _argument_problem(arguments: dict[str, Any], schema: dict[str, Any]) -> str | None:
    # transformers writes an optional type as `nullable`, which JSON Schema does not know.
    properties = dict(schema.get("properties") or {})
    for name, parameter in properties.items():
        if isinstance(parameter, dict) and parameter.get("nullable") and arguments.get(name) is None:
            properties[name] = {}
    # A hand-written schema may name types that JSON Schema lacks, or refer to a URL. An empty registry fetches none.
    with suppress(SchemaError, Unresolvable):
        Draft202012Validator.check_schema(schema)
        validator = Draft202012Validator(schema | {"properties": properties}, registry=Registry())
        if error := best_match(validator.iter_errors(arguments)):
            return f"{error.path[0]}: {error.message}" if error.path else error.message
    return None
