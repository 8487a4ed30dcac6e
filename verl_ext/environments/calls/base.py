"""What every call format has in common: the reply that it is given, and the parts that it finds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Schemas = dict[str, dict[str, Any]]
"""The JSON schema of each tool's arguments, by the tool's name."""
NAME = "{name}"
"""Stands for the tool's name in a format's `head`."""


@dataclass(frozen=True)
class Call:
    """A tool call that the model wrote.

    If it could not be parsed, `mistake` is set, and `problem` tells the model why.
    """

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    mistake: str | None = None
    """Its kind, such as `malformed` or `cut_off`."""
    problem: str = ""


CUT_OFF = Call(mistake="cut_off", problem="the call was cut off before its end")


def malformed(problem: str) -> Call:
    return Call(mistake="malformed", problem=problem)


@dataclass(frozen=True)
class RawReply:
    """A reply as the model wrote it, with its special tokens."""

    text: str
    before: str = ""
    """What the model read just before it, which may have opened a thinking block."""
    is_cut: bool = False
    """True if a limit on tokens ended it."""
    thinking_ends: frozenset[str] = frozenset()
    """The closing tags of the model's own thinking. Other tags, which a prompt may ask for, stay in the text."""


@dataclass
class ParsedReply:
    """A reply, split into its thinking, its text and its tool calls."""

    text: str = ""
    """The reply without its thinking."""
    content: str = ""
    """The same, and also without the calls that could be parsed."""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    calls_in_thinking: int = 0
    content_with_thinking: str | None = None
    """`content` with the thinking and its tags where the model wrote them. None if the format has no such tags."""


class Thinking(NamedTuple):
    """The text that opens a block of thinking, and the text that closes it."""

    opening: str
    closing: str


@dataclass(frozen=True, kw_only=True)
class CallFormat(ABC):
    """The way in which one family of models writes tool calls."""

    head: str
    """A call up to its arguments, such as `<tool_call><function={name}>`."""
    tail: str = ""
    """A call after its arguments."""
    stop: str | None = None
    """The token with which the model hands over to the tools, if that is not its usual end of turn."""
    after_thinking: str = ""
    """What stands between the end of the thinking and the rest of the reply."""
    text_opening: str = ""
    """What a reply in plain text begins with."""

    @abstractmethod
    def parse(self, reply: RawReply, schemas: Schemas) -> ParsedReply:
        """Split a reply. This never raises: a call that cannot be read has a `mistake`."""

    @abstractmethod
    def opened_thinking(self, reply: RawReply) -> Thinking | None:
        """Return the tags of the thinking that a reply begins with. `opening` is empty if the prompt has it."""

    @abstractmethod
    def write_arguments(self, arguments: dict[str, Any]) -> str: ...

    def write(self, name: str, arguments: Any) -> str:
        """Return a call as a model would write it."""
        arguments = arguments if isinstance(arguments, dict) else {}  # an outside agent may send anything
        return self.head.replace(NAME, name) + self.write_arguments(arguments) + self.tail

    def call_opening(self, name: str | None) -> str:
        """Return the start of a call of this tool, or of any tool, for the model to continue.

        It leaves out last characters that tokenizers join to what follows, as in `=add`, `.add` and ` {`.
        """
        if name is None:
            return self.head.partition(NAME)[0].rstrip("=.")
        return self.head.replace(NAME, name).rstrip(" ")
