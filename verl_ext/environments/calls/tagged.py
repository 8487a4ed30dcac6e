"""The formats in which calls and thinking stand between tags in the reply's text. A call inside thinking is not run."""

import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from verl_ext.environments.calls.base import CUT_OFF, Call, CallFormat, ParsedReply, RawReply, Schemas, Thinking
from verl_ext.rewards.answers.thinking import THINKING_TAG, closing_tag, opens_thinking


class Block(NamedTuple):
    """The calls that follow one opening tag, and where in the reply they end."""

    calls: list[Call]
    end: int
    is_closed: bool


class Extent(NamedTuple):
    """Where a block's body ends, and where the block ends, which is after its closing tag if it has one."""

    body_end: int
    end: int
    is_closed: bool


class _Part(NamedTuple):
    """A piece of a reply: thinking, a block of calls, or else plain text."""

    text: str
    is_thinking: bool = False
    block: Block | None = None


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(CallFormat):
    """Finds the blocks of calls in a reply. A subclass reads what is inside them."""

    opening: str
    """The pattern that begins a block."""
    closing: str = ""
    """The pattern that ends a block. Some formats have none."""

    @abstractmethod
    def read_block(self, text: str, start: int, schemas: Schemas) -> Block:
        """Read the block whose opening tag ends at `start`."""

    def parse(self, reply: RawReply, schemas: Schemas) -> ParsedReply:
        reasoning, text = self._without_own_thinking(reply, schemas)
        parsed = ParsedReply(text=text, reasoning=reasoning, calls_in_thinking=self._count_calls(reasoning))
        for part in self._parts(text, schemas, is_thinking=False, is_thinking_tag=lambda tag: True):
            if part.is_thinking:
                parsed.calls_in_thinking += self._count_calls(part.text)
            if not part.block:
                parsed.content += part.text
                continue
            calls = [CUT_OFF] if reply.is_cut and not part.block.is_closed else part.block.calls
            parsed.calls += calls
            if any(call.mistake for call in calls):
                parsed.content += part.text
        if text != reply.text:
            parsed.content_with_thinking = self._without_calls(reply, schemas)
        return parsed

    def _without_calls(self, reply: RawReply, schemas: Schemas) -> str:
        """Return the reply as it was written, less the calls that could be parsed."""

        def is_parsed(block: Block) -> bool:
            return (block.is_closed or not reply.is_cut) and not any(call.mistake for call in block.calls)

        parts = self._parts(reply.text, schemas, opens_thinking(reply.before), is_thinking_tag=lambda tag: True)
        return "".join(part.text for part in parts if not (part.block and is_parsed(part.block)))

    def opened_thinking(self, reply: RawReply) -> Thinking | None:
        if opens_thinking(reply.before):
            *_, last = THINKING_TAG.finditer(reply.before)
            return Thinking("", closing_tag(last[0]))
        tag = THINKING_TAG.match(reply.text, len(reply.text) - len(reply.text.lstrip()))
        if tag and tag["open"] and closing_tag(tag[0]) in reply.thinking_ends:
            return Thinking(reply.text[: tag.end()], closing_tag(tag[0]))
        return None

    def extent(self, text: str, start: int) -> Extent:
        """Find the end of a block from `start` on: its closing tag, or else the next block or the end of the text."""
        closing = search_from(self.closing, text, start) if self.closing else None
        following = search_from(self.opening, text, start)
        if following and following.end() == start:  # An opening that only looks ahead matches its own block.
            following = search_from(self.opening, text, start + 1)
        if closing and (not following or closing.start() <= following.start()):
            return Extent(closing.start(), closing.end(), is_closed=True)
        end = following.start() if following else len(text)
        return Extent(end, end, is_closed=False)

    def _without_own_thinking(self, reply: RawReply, schemas: Schemas) -> tuple[str, str]:
        """Return the model's own thinking without its tags, and the rest of the reply."""
        opened = self.opened_thinking(reply)
        ends = reply.thinking_ends | ({opened.closing} if opened else set())

        def is_own(tag: str) -> bool:
            return closing_tag(tag) in ends

        parts = self._parts(reply.text, schemas, opens_thinking(reply.before), is_own)
        thinking = "".join(part.text for part in parts if part.is_thinking)
        if not thinking:
            return "", reply.text
        reasoning = THINKING_TAG.sub(lambda tag: "\n" if is_own(tag[0]) else tag[0], thinking)
        return reasoning.strip(), "".join(part.text for part in parts if not part.is_thinking).lstrip()

    def _parts(
        self, text: str, schemas: Schemas, is_thinking: bool, is_thinking_tag: Callable[[str], bool]
    ) -> list[_Part]:
        """Split a reply into parts that, joined, give it again. A thinking tag within a call has no effect."""
        parts: list[_Part] = []
        position = 0
        while True:
            tag = next((tag for tag in THINKING_TAG.finditer(text, position) if is_thinking_tag(tag[0])), None)
            opening = None if is_thinking else search_from(self.opening, text, position)
            if opening and (not tag or opening.start() < tag.start()):
                block = self.read_block(text, opening.end(), schemas)
                parts += [
                    _Part(text[position : opening.start()]),
                    _Part(text[opening.start() : block.end], block=block),
                ]
                position = block.end
            elif tag:
                if not is_thinking and not tag["open"]:  # a lone closing tag: all before it was thinking
                    parts = [_Part(part.text, is_thinking=True) for part in parts]
                    is_thinking = True
                parts += [_Part(text[position : tag.start()], is_thinking), _Part(tag[0], is_thinking=True)]
                position, is_thinking = tag.end(), bool(tag["open"])
            else:
                return [*parts, _Part(text[position:], is_thinking)]

    def _count_calls(self, thinking: str) -> int:
        return len(re.findall(self.opening, thinking))


def search_from(pattern: str, text: str, start: int) -> re.Match[str] | None:
    return re.compile(pattern).search(text, start)


def match_at(pattern: str, text: str, start: int) -> re.Match[str] | None:
    return re.compile(pattern).match(text, start)
