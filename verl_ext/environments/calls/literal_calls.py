"""The formats whose arguments are literals, though not JSON's: Python's calls, and Gemma's own syntax."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from verl_ext.environments.calls.base import Call, Schemas, malformed
from verl_ext.environments.calls.json_calls import call_from_json
from verl_ext.environments.calls.tagged import Block, TaggedFormat, match_at
from verl_ext.environments.calls.values import read_json, read_python, write_json

_GEMMA_QUOTE = '<|"|>'
_GEMMA_STRING = r'<\|"\|>(?s:.*?)<\|"\|>'
_GEMMA_CALL = re.compile(rf"\s*call:([^\s{{]+)\s*((?:{_GEMMA_STRING}|[^<])*+)")
"""The name and the arguments in `call:add{x:1,unit:<|"|>m<|"|>}`."""
_GEMMA_WORD = re.compile(r"(?P<key>[^\s{}\[\],:\"][^{}\[\],:\"]*?)\s*:|(?P<word>\b(?:None|True|False)\b)")
"""Outside strings, a bare key such as `unit:`, or one of the Python words that some of Gemma's templates write."""

_PYTHON_NAME = re.compile(r"[\s,\[]*([\w.-]+)\(")  # `add(`, after the list's bracket or another call
_PYTHON_KEY = re.compile(r"[\s,]*([^\s=(),]+)\s*=")  # `x=`
_PYTHON_CALL_END = re.compile(r"[\s,]*\)")
_PYTHON_PIECE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[][(){},]""", re.DOTALL)
"""A whole quoted string, a bracket or a comma."""


@dataclass(frozen=True, kw_only=True)
class GemmaFormat(TaggedFormat):
    """`call:add{x:1,unit:<|"|>m<|"|>}`: keys are bare, and nothing in a string is escaped."""

    def read_block(self, text: str, start: int, schemas: Schemas) -> Block:
        call = _GEMMA_CALL.match(text, start)
        body_end, end, is_closed = self.extent(text, call.end() if call else start)
        if not (call and is_closed and body_end == call.end()):
            return Block([malformed("write a call as call:NAME{KEY:VALUE}, and close its strings")], end, is_closed)
        pieces = call[2].split(_GEMMA_QUOTE)  # outside a string, inside one, outside, ...
        as_json = [
            json.dumps(piece) if number % 2 else _GEMMA_WORD.sub(_gemma_word_as_json, piece)
            for number, piece in enumerate(pieces)
        ]
        return Block([call_from_json(call[1], "".join(as_json))], end, is_closed)

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return _gemma_literal(arguments)


def _gemma_word_as_json(found: re.Match[str]) -> str:
    return f"{json.dumps(found['key'])}:" if found["key"] else json.dumps(read_python(found["word"]))


def _gemma_literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_literal, value)) + "]"
    return f"{_GEMMA_QUOTE}{value}{_GEMMA_QUOTE}" if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True, kw_only=True)
class PythonFormat(TaggedFormat):
    """`add(x=1, unit="m")`, with one or more calls in a block. A value is JSON or a Python literal; nothing is run."""

    def read_block(self, text: str, start: int, schemas: Schemas) -> Block:
        calls, position = [], start
        try:
            while name := _PYTHON_NAME.match(text, position):
                arguments, position = _python_arguments(text, name.end())
                calls.append(Call(name[1], arguments))
            if calls and (closing := match_at(rf"[\s,]*{self.closing}", text, position)):
                return Block(calls, closing.end(), is_closed=True)
            problem = "write calls as NAME(KEY=VALUE), and close the list"
        except ValueError as error:
            problem = f"the arguments cannot be read: {error}"
        # A closing bracket further on may be one of a value, so it does not show that the call is whole.
        return Block([malformed(problem)], self.extent(text, position).end, is_closed=False)

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return "(" + ", ".join(f"{key}={write_json(value)}" for key, value in arguments.items()) + ")"


def _python_arguments(text: str, position: int) -> tuple[dict[str, Any], int]:
    """Read the arguments after a call's `(`, and return them with the position after its `)`."""
    arguments = {}
    while not (call_end := _PYTHON_CALL_END.match(text, position)):
        if not (key := _PYTHON_KEY.match(text, position)):
            raise ValueError("each needs a name")
        position = _end_of_python_value(text, key.end())
        arguments[key[1]] = _python_value(text[key.end() : position].strip())
    return arguments, call_end.end()


def _end_of_python_value(text: str, start: int) -> int:
    depth = 0
    for piece in _PYTHON_PIECE.finditer(text, start):
        if depth == 0 and piece[0] in (",", ")"):
            return piece.start()
        if piece[0] in ("(", "[", "{"):
            depth += 1
        elif piece[0] in (")", "]", "}"):
            depth -= 1
    raise ValueError("a bracket is not closed")


def _python_value(text: str) -> Any:
    with suppress(ValueError):
        return read_json(text)
    # Some templates leave line breaks in strings as they are.
    escaped = _PYTHON_PIECE.sub(lambda piece: piece[0].replace("\n", "\\n").replace("\r", "\\r"), text)
    return read_python(escaped)
