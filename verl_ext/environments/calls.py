"""Parsing the tool calls in a model's reply, in each supported format. A call inside its thinking is not run.

hermes       <tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call>
qwen3_coder  <tool_call><function=add><parameter=x>1</parameter></function></tool_call>
gpt-oss      <|channel|>commentary to=functions.add <|constrain|>json<|message|>{"x": 1}<|call|>

OpenAI calls the last format Harmony.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from verl_ext.rewards.answers.thinking import THINKING_TAG

FORMATS = ("hermes", "qwen3_coder", "gpt-oss")
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_CALL_OR_THINKING_TAG = re.compile(f"(?P<call>{_OPEN})|{THINKING_TAG.pattern}")
_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>(.*?)(?:</parameter>|(?=<parameter=|</function>)|\Z)", re.DOTALL)
"""A parameter's name and value. Without `</parameter>`, the value ends at the next parameter or with the function."""
_HARMONY_END = re.compile(r"(<\|(?:end|call|return)\|>)")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")  # the tool's name in `to=functions.add`

Schemas = dict[str, dict[str, Any]]
"""The JSON schema of each tool's arguments, by the tool's name."""


@dataclass(frozen=True)
class Call:
    """A tool call that the model wrote.

    If it could not be parsed, `mistake` is set, and `problem` tells the model why.
    """

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    mistake: str | None = None
    """Either `malformed` or `cut_off`."""
    problem: str = ""


CUT_OFF = Call(mistake="cut_off", problem="the call was cut off before its end")


@dataclass
class ParsedReply:
    """A reply, split into its text and its tool calls."""

    content: str = ""
    """The reply's text, without the calls that could be parsed."""
    calls: list[Call] = field(default_factory=list)
    calls_in_thinking: int = 0


def parse_reply(call_format: str, text: str, schemas: Schemas, is_cut: bool, is_thinking: bool) -> ParsedReply:
    """Find the calls in a reply.

    `is_cut` says that a limit ended the text, and `is_thinking` that the prompt opened a thinking block.
    """
    if call_format == "gpt-oss":
        return _read_harmony(text, is_cut)
    read = _hermes_call if call_format == "hermes" else lambda body: _qwen_call(body, schemas)
    parsed = ParsedReply()
    for kind, part in _parts(text, is_thinking):
        if kind == "call":
            call = _tagged_call(part, read, is_cut)
            parsed.calls.append(call)
            if call.mistake:
                parsed.content += part
        else:
            if kind == "thinking":
                parsed.calls_in_thinking += part.count(_OPEN)
            parsed.content += part
    return parsed


def write_call(call_format: str, name: str, arguments: dict[str, Any]) -> str:
    """Return a call as a model would write it in this format."""
    if call_format == "gpt-oss":
        return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}<|call|>"
    if call_format == "hermes":
        return f"{_OPEN}\n{json.dumps({'name': name, 'arguments': arguments})}\n{_CLOSE}"
    arguments = arguments if isinstance(arguments, dict) else {}  # an outside agent may send anything
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"{_OPEN}\n<function={name}>\n{parameters}</function>\n{_CLOSE}"


def _parts(text: str, is_thinking: bool) -> list[tuple[str, str]]:
    """Split the text into parts of the kinds `thinking`, `call` and `text`.

    A thinking tag within a call's arguments has no effect. The parts, joined, give the text again.
    """
    parts: list[tuple[str, str]] = []
    position = 0
    while found := (THINKING_TAG if is_thinking else _CALL_OR_THINKING_TAG).search(text, position):
        if found.groupdict().get("call"):
            end = _end_of_call(text, found.end())
            parts += [("text", text[position : found.start()]), ("call", text[found.start() : end])]
            position = end
            continue
        if not is_thinking and not found["open"]:  # a lone closing tag: all before it was thinking
            parts = [("thinking", part) for _, part in parts]
            is_thinking = True
        parts.append(("thinking" if is_thinking else "text", text[position : found.end()]))
        position, is_thinking = found.end(), bool(found["open"])
    return [*parts, ("thinking" if is_thinking else "text", text[position:])]


def _end_of_call(text: str, start: int) -> int:
    """Return where the call whose body begins at `start` ends: after its closing tag, or else at the next call."""
    after_spaces = len(text) - len(text[start:].lstrip())
    with suppress(ValueError, RecursionError):  # Skip a body of valid JSON, whose strings may hold a tag.
        _, start = json.JSONDecoder().raw_decode(text, after_spaces)
    close, next_open = text.find(_CLOSE, start), text.find(_OPEN, start)
    if close >= 0 and (next_open < 0 or close < next_open):
        return close + len(_CLOSE)
    return next_open if next_open >= 0 else len(text)


def _tagged_call(part: str, read: Callable[[str], Call], is_cut: bool) -> Call:
    if is_cut and not part.endswith(_CLOSE):
        return CUT_OFF
    return read(part.removeprefix(_OPEN))


def _malformed(problem: str) -> Call:
    return Call(mistake="malformed", problem=problem)


def _json(text: str) -> Any:
    """Parse JSON, allowing raw line breaks in strings, but not NaN or Infinity. Raises only `ValueError`."""

    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    try:
        return json.loads(text, strict=False, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _hermes_call(body: str) -> Call:
    if not body.endswith(_CLOSE):
        return _malformed(f"the call does not end with {_CLOSE}")
    try:
        call = _json(body.removesuffix(_CLOSE))
        arguments = call.get("arguments") if isinstance(call, dict) else None
        arguments = _json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        return _malformed(f"the call is not valid JSON: {error}")
    if not (isinstance(arguments, dict) and isinstance(call.get("name"), str)):
        return _malformed('a call needs a "name" and an object of "arguments"')
    return Call(call["name"], arguments)


def _qwen_call(body: str, schemas: Schemas) -> Call:
    if not (function := _FUNCTION.match(body)):
        return _malformed("a call begins with <function=NAME>")
    name = function[1].strip()
    properties = schemas.get(name, {}).get("properties") or {}
    pairs = ((key.strip(), value) for key, value in _PARAMETER.findall(body.removesuffix(_CLOSE)))
    return Call(name, {key: _typed(value, properties.get(key) or {}) for key, value in pairs})


def _typed(value: str, schema: dict[str, Any]) -> Any:
    """Convert a parameter's text to the type that its schema names, where that is possible."""
    value = value.removeprefix("\n").removesuffix("\n")
    kind = schema.get("type", "union" if "anyOf" in schema else "string")
    if value == "null":
        return None
    if kind != "string":
        with suppress(ValueError):
            return _json(value.lower() if kind == "boolean" else value)  # Models also write Python's `True`.
    return value


def _read_harmony(text: str, is_cut: bool) -> ParsedReply:
    parsed = ParsedReply()
    for head, body, end in _harmony_messages(text):
        recipient = _RECIPIENT.search(head)
        if "<|channel|>analysis" in head:  # the channel for thinking
            parsed.calls_in_thinking += (1 if recipient else 0) + body.count("to=functions.")
        elif not recipient:
            parsed.content += body
        elif is_cut and not end:
            parsed.calls.append(CUT_OFF)
        else:
            try:
                arguments = _json(body)
            except ValueError as error:
                parsed.calls.append(_malformed(f"the arguments are not valid JSON: {error}"))
            else:
                is_object = isinstance(arguments, dict)
                parsed.calls.append(Call(recipient[1], arguments) if is_object else _malformed("give a JSON object"))
    return parsed


def _harmony_messages(text: str) -> Iterator[tuple[str, str, str]]:
    """Yield the header, the body and the end token of each message in gpt-oss's format."""
    pieces = [*_HARMONY_END.split(text), ""]  # message, end token, message, end token, ...
    for message, end in zip(pieces[::2], pieces[1::2], strict=True):
        head, marker, body = message.partition("<|message|>")
        has_header = marker or "<|channel|>" in head
        yield (head, body, end) if has_header else ("", message, end)
