"""How one model's tokens and an agent's messages turn into each other."""

import re
from dataclasses import replace
from typing import Any

from verl_ext.config.settings import AgentSettings
from verl_ext.data.chat_template import ChatTemplate, Message
from verl_ext.data.tokenizer import stop_token_ids
from verl_ext.environments.calls import Reading, Schemas, read_calls
from verl_ext.rewards.answers.thinking import opens_thinking

_HARMONY_CALL = "<|call|>"


class Dialect:
    def __init__(self, settings: AgentSettings, tokenizer: Any) -> None:
        self.settings, self.tokenizer, self.template = settings, tokenizer, ChatTemplate(settings.prompts, tokenizer)
        self.closers = stop_token_ids(settings.prompts.model, tokenizer)
        """The tokens that end a turn."""
        self.stop: tuple[str, ...] = ()
        if settings.call_format == "gpt-oss":  # whose first generation configs left the end of a call out
            tokens = tokenizer.encode(_HARMONY_CALL, add_special_tokens=False)
            self.stop = () if tokens[0] in self.closers else (_HARMONY_CALL,)
            self.closers += tuple(tokens) if len(tokens) == 1 else ()
        specials = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(specials | set(tokenizer.all_special_tokens), key=lambda token: (-len(token), token))
        self._special = re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def read(self, tokens: list[int], after: str, prefill: str, tools: list[Any], is_cut: bool) -> Reading:
        """The content and the calls of a turn. `after` is the text that the model read just before it."""
        is_closed = tokens[-1] in self.closers and self.settings.call_format != "gpt-oss"
        text, is_thinking = prefill + self.decode(tokens[:-1] if is_closed else tokens), opens_thinking(after)
        reading = read_calls(self.settings.call_format, text, argument_schemas(tools), is_cut, is_thinking)
        content = self._special.sub("", reading.content)
        return replace(reading, content=content.strip() if reading.calls else content)

    def defused(self, text: str) -> str:
        """A tool's text must not be able to end a turn. A zero-width space keeps a special token's spelling text."""
        return self._special.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)

    def sequel(self, turn: Message, last_token: int, messages: list[Message]) -> tuple[str, list[int]]:
        return self.template.sequel(turn, last_token, messages, self.closers)


def argument_schemas(tools: list[Any]) -> Schemas:
    functions = [tool.get("function", tool) for tool in tools]
    return {function["name"]: function.get("parameters") or {} for function in functions}
