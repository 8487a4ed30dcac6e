"""Turns a cell into a conversation of `{role, content}` messages, whichever convention it follows."""

import re
from typing import Any

from verl_ext.data.cells import BadRow, as_text, fold, readable, unpacked, without_nulls
from verl_ext.data.media import TEXT_ONLY, refuse_media
from verl_ext.data.table import BLANKS

ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot", "ai", "model"), "assistant"),
    **{role: role for role in ("system", "developer", "tool")},
}
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
SPELLED_OUT = r"""^\s*(?:\[\s*)?\{\s*['"]"""
"""How a conversation starts that was saved as text. The fingerprint uses this pattern too, so it must not change."""
STARTS_LIKE_AN_OBJECT = rf"^[{BLANKS}]*(?:\[[{BLANKS}]*)?\{{"
"""A pattern for Arrow that finds at least every text that Python takes for a conversation."""
SURELY_MESSAGES = re.compile(r"""\[\s*\{\s*['"](role|content)['"]\s*:""")


def role_of(name: str) -> str:
    """Return the usual name of a role. An unknown role stays as typed, for the chat templates that know it."""
    return ROLES.get(fold(name), name)


def conversation_in(value: Any) -> Any:
    """Parse a conversation that is saved as text. Return other values unchanged, including other JSON."""
    if not isinstance(value, str) or not re.match(SPELLED_OUT, value.lstrip()):
        return value
    parsed = unpacked(value)
    for entry in map(_fields, parsed if isinstance(parsed, list) else [parsed]):
        has_role = any(fold(str(entry.get(key))) in ROLES for key in ROLE_KEYS)
        if entry.keys() >= {"role", "content"} or (has_role and entry.keys() & CONTENT_KEYS):
            return parsed
    return value


def as_messages(value: Any, column: str, prefills: bool) -> list[dict[str, Any]]:
    """Read a prompt's cell as messages. `prefills` allows it to end with the beginning of the assistant's turn."""
    value = conversation_in(readable(value, column))
    # A question may open by quoting such a list; then it goes on after the list.
    if (
        isinstance(value, str)
        and SURELY_MESSAGES.match(value.lstrip())
        and (value.rstrip()[-1] == "]" or "}]" not in value)
    ):
        raise BadRow(f"'{column}' starts like a list of messages, but cannot be read as one. Save it as whole JSON.")
    if isinstance(value, list | dict):
        messages = [as_message(entry, column) for entry in (value if isinstance(value, list) else [value])]
    else:
        messages = [{"role": "user", "content": as_text(value)}]
    if not any(message["content"].strip() for message in messages):
        raise BadRow(f"'{column}' is empty. Fill in the prompt or remove the row.")
    if messages[-1]["role"] == "assistant" and not prefills:
        raise BadRow(
            f"'{column}' ends with the assistant's turn, which would give the answer away. Remove that turn, or have "
            "the model go on with it by data.continue_final_message=true."
        )
    return messages


def _fields(entry: Any) -> dict[str, Any]:
    """Return an entry's fields under normalised names, without the nulls that parquet pads objects with."""
    return {fold(str(key)): item for key, item in entry.items() if item is not None} if isinstance(entry, dict) else {}


def as_message(entry: Any, column: str) -> dict[str, Any]:
    """Return one message with a standard `role`, a text `content`, and its other fields."""
    fields = _fields(entry)
    role, content = (
        next((fields.pop(key) for key in keys if key in fields), None) for keys in (ROLE_KEYS, CONTENT_KEYS)
    )
    if isinstance(content, list):
        content = "\n".join(_text_part(part, column) for part in content)
    if calls := unpacked(fields.get("tool_calls")):
        if not isinstance(calls, list):
            raise BadRow(f"'{column}' has 'tool_calls' that are no list.")
        fields["tool_calls"], content = list(map(_call, without_nulls(calls))), content or ""
    elif isinstance(fields.get("tool_calls"), str):  # an empty list, saved as text
        del fields["tool_calls"]
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadRow(f"'{column}' must be text, or a list of messages whose 'role' and 'content' are text.")
    for name, value in fields.items():
        refuse_media(name, value)
    return {"role": role_of(role), "content": content} | fields


def _call(call: Any) -> Any:
    """Parse a tool call's arguments: OpenAI's format has them as JSON text, but chat templates need an object."""
    if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
        return call | {"function": function | {"arguments": unpacked(function.get("arguments") or {})}}
    return call


def _text_part(part: Any, column: str) -> str:
    fields = {"text": part} if isinstance(part, str) else _fields(part)
    kind = fields.get("type") or next((key for key in fields if key != "text"), "text")
    if kind not in ("text", "input_text", "output_text"):
        raise BadRow(f"'{column}' has a part of type '{kind}', {TEXT_ONLY} Remove such rows.")
    if not isinstance(fields.get("text"), str):
        raise BadRow(f"'{column}' has a part without text. Give each part a 'text', or make the content one text.")
    return fields["text"]
