"""Making a reply follow its request's rules, by writing its beginning for the model.

Nothing masks the logits. The model reads the beginning of a call or of a JSON object as it reads a prompt, and samples
the rest freely. So every trained token has the probability that the learner computes for it, and the written ones are
not trained. A model that begins with thinking finishes that first.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from difflib import SequenceMatcher

from jsonschema.exceptions import best_match

from verl_ext.core.episode import Segment, Turn
from verl_ext.core.model_input import ModelInput
from verl_ext.core.seeding import derive_seed
from verl_ext.data.chat_template import Message
from verl_ext.environments.base import Policy
from verl_ext.environments.calls import RawReply
from verl_ext.environments.calls.base import Thinking
from verl_ext.environments.calls.values import read_json, validator_of
from verl_ext.environments.chat_renderer import ChatRenderer
from verl_ext.environments.exchange import Exchange, ReplyPart

_PEEK_TOKENS = 8
"""Enough tokens to tell whether a reply begins with thinking."""
_CODE_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


class Steering:
    """Samples one reply under its rules."""

    def __init__(
        self, renderer: ChatRenderer, policy: Policy, exchange: Exchange, tokens_left: Callable[[Turn], int]
    ) -> None:
        """`exchange` has the turn that would be sampled if there were no rules."""
        self._renderer, self._policy, self._exchange, self._tokens_left = renderer, policy, exchange, tokens_left
        self._format, self._free_turn = renderer.call_format, exchange.turn
        self._thinking: ReplyPart | None = None
        self._after_thinking = ""

    async def sample(self) -> list[ReplyPart]:
        """Return the parts of the reply. There are none if its beginning alone would exceed the limit on tokens."""
        if not self._needs_opening():
            await self._policy.sample(self._free_turn, may_continue=True)
            return [ReplyPart("", self._free_turn)]
        await self._think()
        if self._thinking and self._thinking.turn.finish_reason == "length":
            return [self._thinking]
        rules = self._exchange.rules
        answer = await self._call(rules.must_call) if rules.must_call else await self._answer(self._json_opening())
        if self._thinking and not answer:
            self._thinking.turn.finish_reason = "length"
        return [part for part in (self._thinking, answer) if part]

    def _needs_opening(self) -> bool:
        """Say whether the reply's beginning is known. With a schema and tools, it may be either JSON or a call."""
        rules = self._exchange.rules
        may_call = bool(self._exchange.tools) and rules.max_calls != 0
        must_be_object = rules.json_schema is not None and rules.json_schema.get("type") == "object"
        return bool(rules.must_call) or (must_be_object and not may_call and not self._exchange.has_prefill)

    def _json_opening(self) -> str:
        return self._format.text_opening + "{"

    async def _think(self) -> None:
        """Let the model think to the end, if it would begin with that."""
        if not (tags := await self._thinking_tags()):
            return
        self._thinking = await self._continue(tags.opening, self._free_turn.seed, stop=(tags.closing,))
        if self._thinking:
            is_closed = tags.closing in self._renderer.decode(self._thinking.turn.answer.tokens)
            self._after_thinking = ("" if is_closed else tags.closing) + self._format.after_thinking

    async def _thinking_tags(self) -> Thinking | None:
        """Return the tags of the thinking that the prompt has opened, or that a few trial tokens begin."""
        reply = RawReply("", self._exchange.observed_text, thinking_ends=self._renderer.thinking_ends)
        if tags := self._format.opened_thinking(reply):
            return tags
        if not (reply.thinking_ends or self._format.text_opening):
            return None
        # The trial is not trained: it would count only where it chose to think.
        free_turn = self._free_turn
        max_tokens = min(_PEEK_TOKENS, self._tokens_left(free_turn))
        trial = replace(free_turn, seed=derive_seed(free_turn.seed, "trial"), max_tokens=max_tokens, answer=Segment())
        await self._policy.sample(trial, may_continue=True)
        return self._format.opened_thinking(replace(reply, text=self._renderer.decode(trial.answer.tokens)))

    async def _call(self, names: tuple[str, ...]) -> ReplyPart | None:
        """Sample a call of one of these tools.

        If the model names none of them, that attempt is dropped, and it is given the name that it came closest to.
        """
        if len(names) == 1:
            return await self._answer(self._format.call_opening(names[0]))
        attempt = await self._answer(self._format.call_opening(None))
        if not attempt:
            return None
        calls = self._renderer.parse(attempt.turn, "", self._format.call_opening(None), self._exchange.tools).calls
        if (calls and calls[0].name in names) or named_tool(self._renderer, attempt, names):
            return attempt
        written = self._renderer.text_of(attempt.turn)
        closest = max(names, key=lambda name: SequenceMatcher(None, name, written[: len(name) + 1]).ratio())
        return await self._answer(self._format.call_opening(closest))

    async def _answer(self, opening: str) -> ReplyPart | None:
        return await self._continue(self._after_thinking + opening, derive_seed(self._free_turn.seed, opening))

    async def _continue(self, opening: str, seed: int, stop: tuple[str, ...] = ()) -> ReplyPart | None:
        """Write `opening` after the thinking or the prompt, and sample what follows. Return None without room."""
        free_turn, written = self._free_turn, self._renderer.encode(opening)
        max_tokens = free_turn.max_tokens or 0
        if self._thinking:
            turn = Turn(ModelInput(written), seed, parent=self._thinking.turn)
            max_tokens -= len(self._thinking.turn.answer.tokens)
        else:
            turn = Turn(free_turn.observed.followed_by(written), seed, parent=free_turn.parent)
        turn.max_tokens, turn.stop = min(max_tokens, self._tokens_left(turn)), free_turn.stop + stop
        if turn.max_tokens <= 0:
            return None
        await self._policy.sample(turn, may_continue=True)
        return ReplyPart(opening, turn)


def named_tool(renderer: ChatRenderer, part: ReplyPart, names: tuple[str, ...]) -> tuple[str, str] | None:
    """Return which of these tools a part begins to call, and the text after that, however broken it is."""
    text = part.opening + renderer.raw_text_of(part.turn)
    for name in sorted(names, key=len, reverse=True):  # One name may begin with another.
        opening = renderer.call_format.call_opening(name)
        if 0 <= (start := text.find(opening)) <= len(part.opening):
            return name, renderer.without_special_tokens(text[start + len(opening) :]).strip()
    return None


def with_json_instruction(messages: list[Message], schema: dict[str, object]) -> list[Message]:
    """Tell the model the schema of its answer, in the last message that is not its own."""
    instruction = f"Give your final answer as JSON alone, with this schema: {json.dumps(schema, ensure_ascii=False)}"
    shown = list(messages)
    for number, message in reversed(list(enumerate(messages))):
        if message["role"] != "assistant":
            shown[number] = message | {"content": f"{message['content']}\n\n{instruction}"}
            break
    return shown


def without_code_fence(text: str) -> str:
    """Return the JSON in a reply that has nothing else. Models like to put it into a block of code."""
    fenced = _CODE_FENCE.fullmatch(text.strip())
    return fenced[1] if fenced else text.strip()


def json_problem(text: str, schema: dict[str, object]) -> str | None:
    """Return why the text is not JSON that fits the schema, or None if it is."""
    try:
        read_json(text)  # refuses NaN, which `json.loads` takes
        error = best_match(validator_of(schema).iter_errors(json.loads(text)))
    except Exception as problem:  # also a schema whose `$ref` leads nowhere
        return f"{problem!s:.300}"
    return f"{error.message:.300}" if error else None
