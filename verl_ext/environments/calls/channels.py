"""The formats in which a reply is a series of messages, each with a header that says: thinking, text or a call."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from verl_ext.environments.calls.base import (
    CUT_OFF,
    Call,
    CallFormat,
    ParsedReply,
    RawReply,
    Schemas,
    Thinking,
    malformed,
)
from verl_ext.environments.calls.json_calls import call_from_json, call_from_object
from verl_ext.environments.calls.tagged import search_from
from verl_ext.environments.calls.values import end_of_json, read_json
from verl_ext.environments.calls.xml_calls import XmlFormat

_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")  # the tool's name in `to=functions.add`


@dataclass(frozen=True, kw_only=True)
class ChannelFormat(CallFormat):
    """Splits a reply into its messages. A subclass says what each one is."""

    thinking: Thinking
    header_end: str
    """The pattern of a header's last token."""
    message_end: str
    """The pattern of the token that ends a message."""
    header_sign: str
    """A pattern by which a header is known even if its last token is missing."""

    @abstractmethod
    def is_thinking(self, header: str) -> bool: ...

    @abstractmethod
    def calls_in(self, header: str, body: str, schemas: Schemas) -> list[Call]:
        """Return a message's calls, or none if it is thinking or text."""

    def parse(self, reply: RawReply, schemas: Schemas) -> ParsedReply:
        parsed = ParsedReply()
        thoughts = []
        for header, body, has_ended in self._messages(reply.text):
            if calls := self.calls_in(header, body, schemas):
                parsed.calls += [CUT_OFF] if reply.is_cut and not has_ended else calls
                parsed.text += body
            elif self.is_thinking(header):
                thoughts.append(body)
                parsed.calls_in_thinking += body.count("to=functions.")
            else:
                parsed.text += body
                parsed.content += body
        parsed.reasoning = "\n".join(thoughts).strip()
        return parsed

    def opened_thinking(self, reply: RawReply) -> Thinking | None:
        return self.thinking if reply.text.startswith(self.thinking.opening) else None

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments)

    def _messages(self, text: str) -> Iterator[tuple[str, str, bool]]:
        """Yield each message's header and body, and whether it has its end token."""
        start = 0
        while start < len(text):
            end = search_from(self.message_end, text, start)
            header_end = search_from(self.header_end, text[: end.start()] if end else text, start)
            if header_end:  # An end token within a string of JSON does not count.
                end = search_from(self.message_end, text, end_of_json(text, header_end.end()) or header_end.end())
            body_end = end.start() if end else len(text)
            if header_end:
                body_start = header_end.end()
            else:
                body_start = body_end if re.search(self.header_sign, text[start:body_end]) else start
            yield text[start:body_start], text[body_start:body_end], bool(end)
            start = end.end() if end else len(text)


@dataclass(frozen=True, kw_only=True)
class HarmonyFormat(ChannelFormat):
    """gpt-oss's format, which OpenAI calls Harmony. A message with a recipient is a call, on whichever channel."""

    def is_thinking(self, header: str) -> bool:
        return "<|channel|>analysis" in header

    def calls_in(self, header: str, body: str, schemas: Schemas) -> list[Call]:
        recipient = _RECIPIENT.search(header)
        return [call_from_json(recipient[1], body)] if recipient else []


@dataclass(frozen=True, kw_only=True)
class MuseFormat(ChannelFormat):
    """Muse's format. A message to `self` is thinking, and one to a tool holds calls in XML."""

    body_format: XmlFormat

    def is_thinking(self, header: str) -> bool:
        return "to=self<" in header

    def calls_in(self, header: str, body: str, schemas: Schemas) -> list[Call]:
        return [] if self.is_thinking(header) else self.body_format.parse(RawReply(body), schemas).calls

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return self.body_format.write_arguments(arguments)


@dataclass(frozen=True, kw_only=True)
class InklingFormat(ChannelFormat):
    """Inkling's format, in which a header's last token says what the message is."""

    def is_thinking(self, header: str) -> bool:
        return header.endswith(self.thinking.opening)

    def calls_in(self, header: str, body: str, schemas: Schemas) -> list[Call]:
        if not header.endswith("<|content_invoke_tool_json|>"):
            return []
        try:
            return [call_from_object(read_json(body), ("args",))]
        except ValueError as error:
            return [malformed(f"the call is not valid JSON: {error}")]
