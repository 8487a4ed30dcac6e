"""Converting between one model's tokens and an agent's chat messages."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from verl_ext.config.settings import AgentSettings
from verl_ext.core.episode import Turn
from verl_ext.data.cells import BadRow
from verl_ext.data.chat_template import ChatTemplate, Message, Variables
from verl_ext.data.tokenizer import stop_token_ids
from verl_ext.data.turn_ends import Overlap
from verl_ext.environments.calls import FORMATS, ParsedReply, Schemas, parse_reply, write_call
from verl_ext.rewards.answers.thinking import opens_thinking

_HARMONY_CALL = "<|call|>"
_PROBE = "Q7probe7Q"


class ChatRenderer:
    """Renders messages with the policy's chat template, and parses the policy's replies into text and tool calls."""

    def __init__(self, settings: AgentSettings, tokenizer: Any) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self.template_formats = _call_formats_of(ChatTemplate(settings.prompts, tokenizer))
        """The formats that can parse a call as the template writes it, or None if the template writes no calls."""
        is_default = settings.format == "hermes"
        self.call_format = self.template_formats[0] if self.template_formats and is_default else settings.format
        """The format in use. The template's format replaces the default, since the model was trained on it."""
        self.template = ChatTemplate(settings.prompts, tokenizer, partial(write_call, self.call_format))
        self.end_token_ids = stop_token_ids(settings.prompts.model, tokenizer)
        """The model's own tokens that end a turn."""
        self.stop: tuple[str, ...] = ()
        """Stop strings that every turn needs, beside those of the run."""
        if self.call_format == "gpt-oss":  # Early releases of its generation config lack the token that ends a call.
            tokens = tokenizer.encode(_HARMONY_CALL, add_special_tokens=False)
            self.stop = () if tokens[0] in self.end_token_ids else (_HARMONY_CALL,)
            if len(tokens) == 1:
                self.end_token_ids += (tokens[0],)
        specials = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(specials | set(tokenizer.all_special_tokens), key=lambda token: (-len(token), token))
        self._special = re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")
        """Matches any special token, and nothing if the tokenizer has none."""

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def text_of(self, turn: Turn) -> str:
        """Decode a turn's answer, without special tokens or the template's end of turn, which may be plain text."""
        text = self.tokenizer.decode(turn.answer.tokens, skip_special_tokens=True)
        return text.removesuffix(self._special.sub("", self._sampled_end(turn)))

    def parse(self, turn: Turn, before: str, prefill: str, tools: list[Any]) -> ParsedReply:
        """Return the content and the calls of a turn.

        `prefill` is the start of the reply that the agent wrote for the model, and `before` the text that precedes it.
        """
        tokens, is_cut = turn.answer.tokens, turn.finish_reason == "length"
        if self.call_format == "gpt-oss":  # Keep the end token, which shows that a call is complete.
            text = self.decode(tokens)
        elif end := self._sampled_end(turn):
            text = self.decode(tokens).removesuffix(end)
        else:
            text = self.decode(tokens[:-1] if tokens[-1] in self.end_token_ids else tokens)
        # Try the template's format and then the configured one, and take the first that finds a valid call.
        candidates = [
            parse_reply(call_format, prefill + text, argument_schemas(tools), is_cut, opens_thinking(before))
            for call_format in dict.fromkeys([self.call_format, self.settings.format])
        ]
        with_valid_call = (each for each in candidates if any(not call.mistake for call in each.calls))
        parsed = next(with_valid_call, candidates[0])
        content = self._special.sub("", parsed.content)
        return replace(parsed, content=content.strip() if parsed.calls else content)

    def escape_special_tokens(self, text: str) -> str:
        """Escape special tokens in a tool's text with a zero-width space, so that the text cannot end a turn."""
        return self._special.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)

    def continuation(
        self, turn: Turn, reply: Message, messages: list[Message], variables: Variables, limit: int
    ) -> tuple[str, list[int] | None] | None:
        """Return the text and the tokens that show the model `messages` after its `turn`, which gave `reply`.

        Returns None if the template cannot append them. Only the tokens are None if the text is far over `limit`.
        """
        text = self.template.following(reply, messages, self.end_token_ids, variables)
        if text is None:
            return None
        return text, self.template.encode_following(text, self._overlap(turn, text).covered, limit)

    def _sampled_end(self, turn: Turn) -> str:
        """Return the part of the template's end of turn that the model wrote itself."""
        return self._overlap(turn, self.template.turn_ends.before_user).sampled

    def _overlap(self, turn: Turn, following: str) -> Overlap:
        tokens = turn.answer.tokens
        has_stopped = turn.finish_reason == "stop" or tokens[-1] in self.end_token_ids
        return self.template.turn_ends.overlap(tokens, has_stopped, following)


def _call_formats_of(template: ChatTemplate) -> list[str] | None:
    """Render a sample call with the template, and return the formats that can parse it."""
    call = {"id": "0" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": _PROBE}}}
    messages: list[Any] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        text = template.render_closed(messages)
    except BadRow:
        return None
    if _PROBE not in text:
        return None
    return [
        name
        for name in FORMATS
        if any(call.name == "probe" for call in parse_reply(name, text, {}, is_cut=False, is_thinking=False).calls)
    ]


def argument_schemas(tools: list[Any]) -> Schemas:
    """Return the schema of each tool's arguments, by the tool's name."""
    functions = [tool.get("function", tool) for tool in tools]
    return {function["name"]: function.get("parameters") or {} for function in functions}
