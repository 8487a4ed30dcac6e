"""NeMo Gym's rows and episodes, which are in OpenAI's Responses format, as chat messages and back."""

import json
from typing import Any

SCHEME = "nemo-gym"
"""What stands before `://` in an entry of a list of files whose rows are NeMo Gym's."""
REQUEST = "responses_create_params"
"""The column of such a row that holds the prompt and the tools."""
ORIGINAL_ROW = "nemo_gym_row"
"""The field of `extra_info` that keeps the whole row for the server, as JSON text."""

Message = dict[str, Any]


def prompt_of(request: dict[str, Any]) -> list[Message]:
    """Return a request's input as chat messages. Raises `ValueError` or `KeyError` for an item that is none."""
    messages = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    items = [{"role": "user", "content": request["input"]}] if isinstance(request["input"], str) else request["input"]
    for item in items:
        kind = item.get("type") or "message"
        if kind == "message":
            messages.append({"role": item["role"], "content": item["content"]})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            messages.append({"role": "tool", "content": item["output"], "tool_call_id": item["call_id"]})
        elif kind != "reasoning":  # Chat templates drop the thinking of earlier turns too.
            raise ValueError(f"its input has an item of the type '{kind}', which is not supported")
    return messages


def tools_of(request: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a request's tools in the form that chat templates take."""
    schemas = []
    for tool in request.get("tools") or []:
        if tool.get("type") != "function":
            raise ValueError(f"it has a tool of the type '{tool.get('type')}', and only functions are supported")
        function = {"name": tool["name"], "description": tool.get("description") or ""}
        function["parameters"] = tool.get("parameters") or {"type": "object", "properties": {}}
        schemas.append({"type": "function", "function": function})
    return schemas


def response_of(request: dict[str, Any], messages: list[Message]) -> dict[str, Any]:
    """Return the messages that followed the prompt as the `response` that a resources server verifies."""
    output: list[dict[str, Any]] = []
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            output += _assistant_items(message, number)
        elif any(item.get("call_id") == message["tool_call_id"] for item in output):  # A malformed call has no item.
            output.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
    return {
        "id": "response",
        "object": "response",
        "created_at": 0,
        "model": "policy",
        "output": output,
        "tools": request.get("tools") or [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }


def _assistant_items(message: Message, number: int) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    if thinking := message.get("reasoning_content"):
        summary = [{"type": "summary_text", "text": thinking}]
        items.append({"type": "reasoning", "id": f"reasoning_{number}", "summary": summary})
    calls = message.get("tool_calls") or []
    if message["content"] or not calls:
        content = [{"type": "output_text", "text": message["content"], "annotations": []}]
        items.append({"type": "message", "id": f"message_{number}", "role": "assistant", "content": content})
    for call in calls:
        name, arguments = call["function"]["name"], json.dumps(call["function"]["arguments"])
        items.append({"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments})
    return items
