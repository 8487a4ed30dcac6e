"""OpenAI's Responses API, in which a conversation is a list of items: messages, thinking, calls and their results."""

from typing import Any

from verl_ext.data.chat_template import Message
from verl_ext.environments.endpoint.chat_completions import Json, tool_calls_of
from verl_ext.environments.endpoint.errors import InvalidRequest
from verl_ext.environments.endpoint.rules import checked_tools, json_schema_of, reply_rules
from verl_ext.environments.exchange import Exchange
from verl_ext.environments.hosting.chat import TurnRequest

FIELDS = {
    *("input", "instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls", "text"),
    *("max_output_tokens", "stream", "stream_options"),
}
"""The fields that are followed."""
_UNSUPPORTED_FIELDS = ("conversation", "prompt", "background")
"""These change what the model reads or how the reply arrives, so they cannot be ignored."""
_ECHOED_FIELDS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
"""The request's fields that a response repeats, with their defaults."""


class Responses:
    """One episode's use of the Responses API. It keeps each response, since a later request may refer to it."""

    def __init__(self) -> None:
        self._histories: dict[str, list[Json]] = {}
        """By a response's id, the items that led to it and its own."""
        self._items: dict[str, Json] = {}

    def turn_request(self, body: Json) -> TurnRequest:
        for name in _UNSUPPORTED_FIELDS:
            if body.get(name):
                message = f"'{name}' is not supported. Send 'input', and perhaps 'previous_response_id'."
                raise InvalidRequest(message, name, "unsupported_parameter")
        messages = as_messages(self._input_items(body))
        if instructions := body.get("instructions"):
            messages.insert(0, {"role": "system", "content": instructions})
        tools = body.get("tools", [])
        tools = checked_tools(list(map(_chat_tool, tools)) if isinstance(tools, list) else tools)
        text = body.get("text", {})
        schema = json_schema_of(text.get("format") if isinstance(text, dict) else text, "text.format")
        return TurnRequest(messages, tools, body.get("max_output_tokens"), rules=reply_rules(body, tools, schema))

    def response(self, body: Json, exchange: Exchange | None, model: Any) -> Json:
        """Return the response, and keep it. `exchange` is None if it was refused at the episode's limit on turns."""
        # The ids and `created_at` are reproducible, because an agent may put them into its next prompt.
        suffix = f"{exchange.turn.seed if exchange else 0:x}"
        status = "completed" if exchange and not exchange.is_cut_short else "incomplete"
        output = _output_items(exchange, suffix, status)
        self._histories[f"resp_{suffix}"] = [*self._input_items(body), *output]
        self._items |= {item["id"]: item for item in output}
        read, written = (exchange.prompt_tokens, exchange.sampled_tokens) if exchange else (0, 0)
        return {name: body.get(name, default) for name, default in _ECHOED_FIELDS.items()} | {
            "id": f"resp_{suffix}",
            "object": "response",
            "created_at": 0,
            "model": model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": output,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }

    def _input_items(self, body: Json) -> list[Json]:
        """Return the whole conversation: the items of the previous response, if one is named, and the new ones."""
        items = body.get("input", [])
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            raise InvalidRequest("'input' must be text, or a list of items.", "input")
        earlier = []
        if previous := body.get("previous_response_id"):
            if str(previous) not in self._histories:
                message = f"This episode has no response '{previous!s:.80}'."
                raise InvalidRequest(message, "previous_response_id", "previous_response_not_found")
            earlier = self._histories[previous]
        return [*earlier, *map(self._resolved, items)]

    def _resolved(self, item: Json) -> Json:
        if item.get("type") != "item_reference":
            return item
        if (item_id := str(item.get("id"))) not in self._items:
            raise InvalidRequest(f"This episode has no item '{item_id:.80}'.", "input")
        return self._items[item_id]


def as_messages(items: list[Json]) -> list[Message]:
    """Convert items to chat messages. The thinking, the text and the calls of one reply become one message."""
    messages: list[Message] = []

    def reply_without(*fields: str) -> Message:
        """Return the assistant's message that is being put together, or a new one if that has any of these fields."""
        if not messages or messages[-1]["role"] != "assistant" or any(messages[-1].get(name) for name in fields):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                reply_without("content")["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                parts = item.get("content") if isinstance(item.get("content"), list) else []
                thinking = "\n".join(str(part.get("text", "")) for part in parts or () if isinstance(part, dict))
                reply_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = thinking
            case "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                reply_without().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            case other:
                raise InvalidRequest(f"Items of the type '{other!s:.80}' are not supported.", "input")
    return messages


def _chat_tool(tool: Any) -> Any:
    """Nest a function's schema as the chat API does, which is the form that chat templates know."""
    if not isinstance(tool, dict) or tool.get("type") != "function":
        return None
    fields = {name: tool[name] for name in ("name", "description", "parameters") if tool.get(name) is not None}
    return {"type": "function", "function": fields}


def _output_items(exchange: Exchange | None, suffix: str, status: str) -> list[Json]:
    items: list[Json] = []
    if exchange and exchange.reasoning:
        thinking = {"type": "reasoning_text", "text": exchange.reasoning}
        items.append({"type": "reasoning", "id": f"rs_{suffix}", "summary": [], "content": [thinking]})
    content, calls = (exchange.content, tool_calls_of(exchange)) if exchange else ("", [])
    if content or not calls:
        text = {"type": "output_text", "text": content, "annotations": [], "logprobs": []}
        items.append(
            {"type": "message", "id": f"msg_{suffix}", "role": "assistant", "status": status, "content": [text]}
        )
    for call in calls:
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        items.append({"type": "function_call", "status": status} | ids | call["function"])
    return items
