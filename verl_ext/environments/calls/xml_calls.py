"""The formats in which each argument has tags of its own, and a string has no quotes."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from verl_ext.environments.calls.base import Call, Schemas, malformed
from verl_ext.environments.calls.tagged import Block, TaggedFormat, match_at, search_from
from verl_ext.environments.calls.values import parameter_schemas, read_json, typed_value, write_json


@dataclass(frozen=True, kw_only=True)
class XmlFormat(TaggedFormat):
    """A call such as `<invoke name="add"><parameter name="x">1</parameter></invoke>`."""

    header: str
    """The pattern from the opening tag to the first parameter. Its first group is the tool's name."""
    parameter: str
    """The pattern that opens a value. Its first group is the key. A second says whether the value is a string."""
    value_end: str
    """The tag that closes a value."""
    written_parameter: str
    """A parameter to fill in, with `{key}`, `{value}` and perhaps `{is_string}`."""

    def read_block(self, text: str, start: int, schemas: Schemas) -> Block:
        if not (header := match_at(self.header, text, start)):
            _, end, is_closed = self.extent(text, start)
            return Block([malformed(self._missing_name())], end, is_closed)
        name, position = header[1].strip(), header.end()
        schema = schemas.get(name, {})
        arguments: dict[str, Any] = {}
        while parameter := match_at(rf"\s*{self.parameter}", text, position):
            key = parameter[1].strip()
            value_end, position = self._end_of_value(text, parameter.end(), schema, given={*arguments, key})
            arguments[key] = self._value(text[parameter.end() : value_end], parameter, schema)
        body_end, end, is_closed = self.extent(text, position)
        if not self._ends_well(text[position:body_end], is_closed):
            return Block([malformed("the call lacks a tag, or has text outside its parameters")], end, is_closed)
        return Block([Call(name, arguments)], end, is_closed)

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return "".join(
            self.written_parameter.format(
                key=key,
                value=value if isinstance(value, str) else write_json(value),
                is_string=write_json(isinstance(value, str)),
            )
            for key, value in arguments.items()
        )

    def _missing_name(self) -> str:
        return "the call does not begin with the tool's name"

    def _ends_well(self, rest: str, is_closed: bool) -> bool:
        """Say whether a call is whole, given the text after its last parameter."""
        return is_closed and not rest.strip()

    def _end_of_value(self, text: str, start: int, schema: dict[str, Any], given: set[str]) -> tuple[int, int]:
        """Return where a value ends, and where its closing tag does.

        Nothing in a value is escaped. So a closing tag counts only before another parameter or the call's end.
        """
        end = search_from(rf"{self.value_end}(?=\s*(?:{self.parameter}|{self.closing}))", text, start)
        end = end or search_from(rf"{self.value_end}|\Z", text, start)
        assert end
        return end.span()

    def _value(self, text: str, parameter: re.Match[str], schema: dict[str, Any]) -> Any:
        key, *is_string = parameter.groups()
        if is_string == ["true"]:
            return text
        if is_string:
            with suppress(ValueError):
                return read_json(text)
        return typed_value(text, key.strip(), schema, writes_python=False)


@dataclass(frozen=True, kw_only=True)
class QwenXmlFormat(XmlFormat):
    """`<function=add><parameter=x>1</parameter></function>`. These models often leave closing tags out."""

    header: str = r"\s*<function=([^<>\n]+)>"
    parameter: str = r"<parameter=([^<>\n]+)>"
    value_end: str = "</parameter>"
    written_parameter: str = "<parameter={key}>\n{value}\n</parameter>\n"

    def _missing_name(self) -> str:
        return "a call begins with <function=NAME>"

    def _ends_well(self, rest: str, is_closed: bool) -> bool:
        return not rest.partition("</function>")[0].strip()

    def _end_of_value(self, text: str, start: int, schema: dict[str, Any], given: set[str]) -> tuple[int, int]:
        """Without `</parameter>`, a value ends with the call, or at a parameter that is still to come."""
        known = parameter_schemas(schema)
        to_come = [re.escape(f"<parameter={key}>") for key in known if key not in given] if known else [self.parameter]
        call_end = rf"</function>\s*(?:{self.closing}|\Z)"
        closed = rf"</parameter>(?=\s*(?:{self.parameter}|</function>|{self.closing}))"
        end = search_from(f"{closed}|(?={'|'.join([call_end, *to_come])})", text, start)
        end = end or search_from(rf"</parameter>|(?=</function>|{self.closing})|\Z", text, start)
        assert end
        return end.span()

    def _value(self, text: str, parameter: re.Match[str], schema: dict[str, Any]) -> Any:
        own_line = text.removeprefix("\n").removesuffix("\n")
        return typed_value(own_line, parameter[1].strip(), schema, writes_python=True)
