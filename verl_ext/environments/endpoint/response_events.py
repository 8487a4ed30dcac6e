"""A finished response of the Responses API as the events of a stream."""

import json
from collections.abc import Iterator

from verl_ext.environments.endpoint.chat_completions import Json

Event = tuple[str, Json]


def stream(response: Json) -> str:
    """Return the server-sent events."""
    return "".join(
        f"event: {kind}\ndata: {json.dumps({'type': kind, 'sequence_number': number} | fields)}\n\n"
        for number, (kind, fields) in enumerate(_events(response))
    )


def _events(response: Json) -> Iterator[Event]:
    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield "response.created", {"response": begun}
    yield "response.in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        is_call = item["type"] == "function_call"
        empty: Json = {"arguments": ""} if is_call else {"content": []}
        yield "response.output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        for kind, fields in _call_events(item) if is_call else _text_events(item["content"][0]):
            yield kind, {"output_index": index, "item_id": item["id"]} | fields
        yield "response.output_item.done", {"output_index": index, "item": item}
    yield f"response.{response['status']}", {"response": response}


def _call_events(call: Json) -> Iterator[Event]:
    yield "response.function_call_arguments.delta", {"delta": call["arguments"]}
    yield "response.function_call_arguments.done", {"name": call["name"], "arguments": call["arguments"]}


def _text_events(part: Json) -> Iterator[Event]:
    """Yield the events of an item's only part, which is `output_text` or `reasoning_text`."""
    place = {"content_index": 0}
    yield "response.content_part.added", place | {"part": part | {"text": ""}}
    yield f"response.{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
    yield f"response.{part['type']}.done", place | {"text": part["text"], "logprobs": []}
    yield "response.content_part.done", place | {"part": part}
