"""The formats whose arguments are a JSON object."""

import json
from dataclasses import dataclass
from typing import Any

from verl_ext.environments.calls.base import Call, Schemas, malformed
from verl_ext.environments.calls.tagged import Block, Extent, TaggedFormat, match_at
from verl_ext.environments.calls.values import end_of_json, read_json


@dataclass(frozen=True, kw_only=True)
class _JsonFormat(TaggedFormat):
    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments)

    def json_extent(self, text: str, start: int) -> Extent:
        """Find the end of a block whose JSON begins at `start`. A tag within one of its strings does not end it."""
        end = end_of_json(text, start)
        if end and not self.closing:
            return Extent(end, end, is_closed=True)
        return self.extent(text, end or start)


@dataclass(frozen=True, kw_only=True)
class JsonObjectFormat(_JsonFormat):
    """A call is one object with the name and the arguments: `{"name": "add", "arguments": {"x": 1}}`."""

    name_key: str = "name"
    argument_keys: tuple[str, ...] = ("arguments",)
    is_list: bool = False
    """True if a block is a list of such objects."""

    def read_block(self, text: str, start: int, schemas: Schemas) -> Block:
        body_end, end, is_closed = self.json_extent(text, start)
        if self.closing and not is_closed:
            tag = self.closing.replace("\\", "")
            return Block([malformed(f"the call does not end with {tag}")], end, is_closed)
        try:
            body = read_json(text[start:body_end])
            entries = body if self.is_list and isinstance(body, list) and body else [body]
            calls = [call_from_object(entry, self.argument_keys, self.name_key) for entry in entries]
        except ValueError as error:
            calls = [malformed(f"the call is not valid JSON: {error}")]
        return Block(calls, end, is_closed)


@dataclass(frozen=True, kw_only=True)
class NameAndJsonFormat(_JsonFormat):
    """A call is the name and then the arguments: `add[ARGS]{"x": 1}`."""

    header: str
    """The pattern from the opening tag to the arguments. Its first group is the tool's name."""

    def read_block(self, text: str, start: int, schemas: Schemas) -> Block:
        header = match_at(self.header, text, start)
        body_end, end, is_closed = self.json_extent(text, header.end()) if header else self.extent(text, start)
        if not header or (self.closing and not is_closed):
            return Block([malformed("the call lacks its name or one of its tags")], end, is_closed)
        return Block([call_from_json(header[1], text[header.end() : body_end])], end, is_closed)


def call_from_object(call: Any, argument_keys: tuple[str, ...], name_key: str = "name") -> Call:
    """Read a parsed object with a name and arguments. Raises `ValueError` if those are text that is not JSON."""
    fields = call if isinstance(call, dict) else {}
    arguments = next((fields[key] for key in argument_keys if key in fields), None)
    if isinstance(arguments, str):
        arguments = read_json(arguments)
    if not (isinstance(arguments, dict) and isinstance(fields.get(name_key), str)):
        return malformed(f'a call needs a "{name_key}" and an object of "{argument_keys[0]}"')
    return Call(fields[name_key], arguments)


def call_from_json(name: str, arguments: str) -> Call:
    try:
        parsed = read_json(arguments)
    except ValueError as error:
        return malformed(f"the arguments are not valid JSON: {error}")
    return Call(name, parsed) if isinstance(parsed, dict) else malformed("give a JSON object")
