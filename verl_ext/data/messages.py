"""Turns a cell into a conversation of `{role, content}` messages, whichever convention it follows."""

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

from verl_ext.core.images import Image
from verl_ext.data.cells import BadRow, as_text, decoded, normalise_name, parse_serialised, readable, without_nulls
from verl_ext.data.media import UNSEEN, refuse_media
from verl_ext.data.table import BLANKS

ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot", "ai", "model"), "assistant"),
    **{role: role for role in ("system", "developer", "tool")},
}
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
SERIALISED_OBJECT_START = r"""^\s*(?:\[\s*)?\{\s*['"]"""
"""The start of an object, or a list of them, that was saved as text: `{"` or `[{'`. Fingerprints depend on it."""
STARTS_LIKE_AN_OBJECT = rf"^[{BLANKS}]*(?:\[[{BLANKS}]*)?\{{"
"""A looser pattern for Arrow, which matches at least every text that `parse_conversation` would parse."""
SURELY_MESSAGES = re.compile(r"""\[\s*\{\s*['"](role|content)['"]\s*:""")
"""The start of a list of messages, such as `[{"role":`."""
IMAGE_SLOT = "<image:?>"
"""Stands in a message's text for an image block whose image is elsewhere in the row, or has not been read yet."""


def role_of(name: str) -> str:
    """Return the usual name of a role. An unknown role stays as typed, for the chat templates that know it."""
    return ROLES.get(normalise_name(name), name)


def parse_conversation(value: Any) -> Any:
    """Parse a conversation that is saved as text. Return other values unchanged, including other JSON."""
    if not isinstance(value, str) or not re.match(SERIALISED_OBJECT_START, value.lstrip()):
        return value
    parsed = parse_serialised(value)
    for entry in map(_fields, parsed if isinstance(parsed, list) else [parsed]):
        has_role = any(normalise_name(str(entry.get(key))) in ROLES for key in ROLE_KEYS)
        if entry.keys() >= {"role", "content"} or (has_role and entry.keys() & CONTENT_KEYS):
            return parsed
    return value


def as_messages(value: Any, column: str, allows_prefill: bool) -> list[dict[str, Any]]:
    """Read a prompt's cell as messages. With `allows_prefill`, it may end with the start of the assistant's turn."""
    value = parse_conversation(readable(value, column))
    if isinstance(value, str) and _is_broken_conversation(value):
        raise BadRow(f"'{column}' starts like a list of messages, but cannot be read as one. Save it as whole JSON.")
    if isinstance(value, list | dict):
        messages = [_message(entry, column, _mark_of) for entry in (value if isinstance(value, list) else [value])]
    else:
        messages = [{"role": "user", "content": as_text(value)}]
    if not any(message["content"].strip() for message in messages):
        raise BadRow(f"'{column}' is empty. Fill in the prompt or remove the row.")
    if messages[-1]["role"] == "assistant" and not allows_prefill:
        raise BadRow(
            f"'{column}' ends with the assistant's turn, which would give the answer away. Remove that turn, or have "
            "the model go on with it by data.continue_final_message=true."
        )
    return messages


def _is_broken_conversation(text: str) -> bool:
    """Say whether text that could not be parsed was meant as a list of messages."""
    if not SURELY_MESSAGES.match(text.lstrip()):
        return False
    # A question may open by quoting such a list. Then the list is closed, and more text follows.
    quotes_a_list = "}]" in text and not text.rstrip().endswith("]")
    return not quotes_a_list


def _fields(entry: Any) -> dict[str, Any]:
    """Return an entry's fields under normalised names, without the nulls that parquet pads objects with."""
    return (
        {normalise_name(str(key)): item for key, item in entry.items() if item is not None}
        if isinstance(entry, dict)
        else {}
    )


def as_message(entry: Any, column: str) -> dict[str, Any]:
    """Return one message with a standard `role`, a text `content`, and its other fields. It may have no images."""
    return _message(entry, column, lambda part: None)


def _message(entry: Any, column: str, mark_of: Callable[[Any], str | None]) -> dict[str, Any]:
    fields = _fields(entry)
    role = _pop_first(fields, ROLE_KEYS)
    content = _pop_first(fields, CONTENT_KEYS)
    if isinstance(content, list):
        runs = groupby(content, lambda part: mark_of(part) is not None)  # only texts get a line break between them
        content = "".join(
            "".join(mark_of(part) or "" for part in run)
            if are_images
            else "\n".join(_text_part(part, column) for part in run)
            for are_images, run in runs
        )
    if calls := parse_serialised(fields.get("tool_calls")):
        if not isinstance(calls, list):
            raise BadRow(f"'{column}' has 'tool_calls' that are no list.")
        fields["tool_calls"] = list(map(_with_parsed_arguments, without_nulls(calls)))
        content = content or ""
    elif isinstance(fields.get("tool_calls"), str):  # an empty list, saved as text
        del fields["tool_calls"]
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadRow(f"'{column}' must be text, or a list of messages whose 'role' and 'content' are text.")
    for name, value in fields.items():
        refuse_media(name, value)
    return {"role": role_of(role), "content": content} | fields


def _pop_first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Remove the first of `keys` that `fields` has, and return its value, or None."""
    return next((fields.pop(key) for key in keys if key in fields), None)


def _with_parsed_arguments(call: Any) -> Any:
    """Parse a tool call's arguments: OpenAI's format has them as JSON text, but chat templates need an object."""
    if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
        return call | {"function": function | {"arguments": parse_serialised(function.get("arguments") or {})}}
    return call


def is_image_block(part: Any) -> bool:
    return decoded(_kind(_fields(part))) in ("image", "image_url", "input_image")


def _mark_of(part: Any) -> str | None:
    """Return the text that stands for an image block, or None for any other part."""
    if not is_image_block(part):
        return None
    return image.mark if isinstance(image := part.get("image"), Image) else IMAGE_SLOT


def _kind(fields: dict[str, Any]) -> Any:
    return fields.get("type") or next((key for key in fields if key != "text"), "text")


def _text_part(part: Any, column: str) -> str:
    """Return the text of one part of a content list, such as `{"type": "text", "text": "Hi"}`."""
    fields = {"text": part} if isinstance(part, str) else _fields(part)
    if (kind := _kind(fields)) not in ("text", "input_text", "output_text"):
        raise BadRow(f"'{column}' has a part of type '{kind}', which is not read, {UNSEEN} Remove such rows.")
    if not isinstance(fields.get("text"), str):
        raise BadRow(f"'{column}' has a part without text. Give each part a 'text', or make the content one text.")
    return fields["text"]
