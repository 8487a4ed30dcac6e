"""How one model's tokens and an agent's messages turn into each other."""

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
from verl_ext.environments.calls import FORMATS, Reading, Schemas, read_calls, write_call
from verl_ext.rewards.answers.thinking import opens_thinking

_HARMONY_CALL = "<|call|>"
_PROBE = "Q7probe7Q"


class Dialect:
    """The policy's chat template, stop tokens and way of writing calls."""

    def __init__(self, settings: AgentSettings, tokenizer: Any) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self.template_formats = _call_formats_of(ChatTemplate(settings.prompts, tokenizer))
        """Those in which the template's own calls can be read. None if it writes no calls."""
        is_default = settings.format == "hermes"
        self.call_format = self.template_formats[0] if self.template_formats and is_default else settings.format
        """A model was trained to write calls as its template does, so the default gives way to that."""
        self.template = ChatTemplate(settings.prompts, tokenizer, partial(write_call, self.call_format))
        self.closers = stop_token_ids(settings.prompts.model, tokenizer)
        """The model's own tokens that end a turn."""
        self.stop: tuple[str, ...] = ()
        if self.call_format == "gpt-oss":  # whose first generation configs left the end of a call out
            tokens = tokenizer.encode(_HARMONY_CALL, add_special_tokens=False)
            self.stop = () if tokens[0] in self.closers else (_HARMONY_CALL,)
            self.closers += tuple(tokens) if len(tokens) == 1 else ()
        specials = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(specials | set(tokenizer.all_special_tokens), key=lambda token: (-len(token), token))
        self._special = re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def text_of(self, turn: Turn) -> str:
        """Without special tokens, and without the template's end of turn, which need not be one."""
        text = self.tokenizer.decode(turn.answer.tokens, skip_special_tokens=True)
        return text.removesuffix(self._special.sub("", self._sampled_end(turn)))

    def read(self, turn: Turn, after: str, prefill: str, tools: list[Any]) -> Reading:
        """The content and the calls of a turn. `after` is the text that the model read just before it."""
        tokens, is_cut = turn.answer.tokens, turn.finish_reason == "length"
        if self.call_format == "gpt-oss":  # whose ends tell a call from an answer
            text = self.decode(tokens)
        elif end := self._sampled_end(turn):
            text = self.decode(tokens).removesuffix(end)
        else:
            text = self.decode(tokens[:-1] if tokens[-1] in self.closers else tokens)
        readings = [
            read_calls(call_format, prefill + text, argument_schemas(tools), is_cut, opens_thinking(after))
            for call_format in dict.fromkeys([self.call_format, self.settings.format])
        ]
        reading = next((one for one in readings if any(not call.mistake for call in one.calls)), readings[0])
        content = self._special.sub("", reading.content)
        return replace(reading, content=content.strip() if reading.calls else content)

    def defused(self, text: str) -> str:
        """A tool's text must not be able to end a turn. A zero-width space keeps a special token's spelling text."""
        return self._special.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)

    def sequel(
        self, turn: Turn, said: Message, messages: list[Message], variables: Variables, limit: int
    ) -> tuple[str, list[int] | None] | None:
        """What the model reads after its turn, with no tokens if far over the limit. None if it cannot be appended."""
        text = self.template.following(said, messages, self.closers, variables)
        if text is None:
            return None
        return text, self.template.encode_following(text, self._overlap(turn, text).covered, limit)

    def _sampled_end(self, turn: Turn) -> str:
        return self._overlap(turn, self.template.turn_ends.before_user).sampled

    def _overlap(self, turn: Turn, following: str) -> Overlap:
        tokens = turn.answer.tokens
        has_stopped = turn.finish_reason == "stop" or tokens[-1] in self.closers
        return self.template.turn_ends.overlap(tokens, has_stopped, following)


def _call_formats_of(template: ChatTemplate) -> list[str] | None:
    call = {"id": "0" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": _PROBE}}}
    messages: list[Any] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        text = template.render_closed(messages)
    except BadRow:
        return None
    if _PROBE not in text:
        return None
    return [
        name for name in FORMATS if any(one.name == "probe" for one in read_calls(name, text, {}, False, False).calls)
    ]


def argument_schemas(tools: list[Any]) -> Schemas:
    functions = [tool.get("function", tool) for tool in tools]
    return {function["name"]: function.get("parameters") or {} for function in functions}
