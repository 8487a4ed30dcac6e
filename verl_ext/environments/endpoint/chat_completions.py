"""OpenAI's Chat Completions API: from a request's body to a `TurnRequest`, and from the turns to the response."""

import json
from collections.abc import Iterator
from typing import Any

from verl_ext.environments.endpoint.errors import InvalidRequest
from verl_ext.environments.endpoint.rules import checked_tools, json_schema_of, reply_rules
from verl_ext.environments.exchange import Exchange
from verl_ext.environments.hosting.chat import TurnRequest

MAX_CHOICES = 128
FIELDS = {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("max_tokens", "max_completion_tokens", "stop", "n", "stream", "stream_options"),
}
"""The fields that are followed."""
Json = dict[str, Any]


def turn_request(body: Json) -> TurnRequest:
    for old, new in (("functions", "tools"), ("function_call", "tool_choice")):
        if old in body:
            raise InvalidRequest(f"'{old}' is not supported. Use '{new}'.", old, "unsupported_parameter")
    stop, tools = body.get("stop", []), checked_tools(body.get("tools", []))
    return TurnRequest(
        body.get("messages", []),
        tools=tools,
        max_tokens=body.get("max_completion_tokens", body.get("max_tokens")),
        stop=tuple(stop) if isinstance(stop, list) else (stop,),
        rules=reply_rules(body, tools, json_schema_of(body.get("response_format"), "response_format")),
    )


def choice_count(body: Json) -> int:
    count = body.get("n", 1)
    if not (isinstance(count, int) and 1 <= count <= MAX_CHOICES):
        raise InvalidRequest(f"'n' must be from 1 to {MAX_CHOICES}.", "n")
    return count


def completion(exchanges: list[Exchange | None], model: Any) -> Json:
    """Return the response. A choice that is None was refused at the episode's limit on turns."""
    answered = [exchange for exchange in exchanges if exchange]
    read = answered[0].prompt_tokens if answered else 0  # The choices share their prompt.
    written = sum(exchange.sampled_tokens for exchange in answered)
    return {
        # `id` and `created` are reproducible, because an agent may put them into its next prompt.
        "id": f"chatcmpl-{answered[0].turn.seed if answered else 0:x}",
        "created": 0,
        "model": model,
        "object": "chat.completion",
        "choices": [_choice(number, exchange) for number, exchange in enumerate(exchanges)],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def stream(response: Json, options: Any) -> str:
    """Return a finished response as server-sent events."""
    head = {name: response[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks: list[Json] = [{"choices": [delta]} for choice in response["choices"] for delta in _deltas(choice)]
    if isinstance(options, dict) and options.get("include_usage"):
        chunks.append({"choices": [], "usage": response["usage"]})
    events = [*(json.dumps(head | chunk) for chunk in chunks), "[DONE]"]
    return "".join(f"data: {event}\n\n" for event in events)


def tool_calls_of(exchange: Exchange) -> list[Json]:
    """Return a reply's calls, with their arguments as text. Broken arguments are text already."""
    calls = []
    for call in exchange.messages[-1].get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return calls


def _choice(number: int, exchange: Exchange | None) -> Json:
    if not exchange:
        return {"index": number, "message": {"role": "assistant", "content": ""}, "finish_reason": "length"}
    calls = tool_calls_of(exchange)
    message: Json = {"role": "assistant", "content": exchange.content or (None if calls else "")}
    if exchange.reasoning:
        message["reasoning_content"] = exchange.reasoning
    if calls:
        message["tool_calls"] = calls
    finish_reason = "length" if exchange.is_cut_short else "tool_calls" if calls else "stop"
    return {"index": number, "message": message, "finish_reason": finish_reason}


def _deltas(choice: Json) -> Iterator[Json]:
    """Yield a finished choice as the chunks of a stream."""
    message = choice["message"]
    deltas = [{name: value for name, value in message.items() if name != "tool_calls"}]
    deltas += [{"tool_calls": [call | {"index": number}]} for number, call in enumerate(message.get("tool_calls", ()))]
    yield from ({"index": choice["index"], "delta": delta, "finish_reason": None} for delta in deltas)
    yield {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
