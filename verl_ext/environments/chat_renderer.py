"""Converting between one model's tokens and an agent's chat messages."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from verl_ext.config.settings import AgentSettings
from verl_ext.core.episode import Turn
from verl_ext.core.images import Images
from verl_ext.core.model_input import ModelInput
from verl_ext.data.cells import BadRow
from verl_ext.data.chat_template import ChatTemplate, Message, Variables
from verl_ext.data.tokenizer import stop_token_ids
from verl_ext.data.turn_ends import Overlap
from verl_ext.environments.calls import FORMATS, ParsedReply, RawReply, Schemas
from verl_ext.environments.calls.detection import formats_of
from verl_ext.environments.image_reader import ImageReader
from verl_ext.rewards.answers.thinking import THINKING_TAG, closing_tag

logger = logging.getLogger(__name__)
_FORMAT_KEY = "actor_rollout_ref.rollout.multi_turn.format"


class ChatRenderer:
    """Renders messages with the policy's chat template, and parses the policy's replies into text and tool calls."""

    def __init__(self, settings: AgentSettings, tokenizer: Any) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self._template_formats = formats_of(ChatTemplate(settings.prompts, tokenizer))
        of_template = self._template_formats.fitting[:1]
        if settings.format == "auto":  # A prompt may show the model `hermes`, whatever it was trained on.
            self._formats = [*of_template, FORMATS["hermes"]]
        else:
            self._formats = [FORMATS[settings.format], *of_template]
        self.call_format = self._formats[0]
        """The format in which calls are written, and which is tried first on a reply."""
        self.template = ChatTemplate(settings.prompts, tokenizer, self.call_format.write)
        self.image_reader = ImageReader(settings.prompts, self.template)
        self.end_token_ids = stop_token_ids(settings.prompts.model, tokenizer)
        """The model's own tokens that end a turn."""
        self.stop: tuple[str, ...] = ()
        """Stop strings that every turn needs, beside those of the run."""
        self._own_format = (of_template or self._formats)[0]
        """The format that the model was trained on, as far as that is known."""
        if stop := self._own_format.stop or self.call_format.stop:
            tokens = self.encode(stop)
            self.stop = () if tokens[0] in self.end_token_ids else (stop,)
            if len(tokens) == 1:
                self.end_token_ids += (tokens[0],)
        own_text = "\n".join([self.template.source, *map(str, tokenizer.added_tokens_decoder.values())])
        self.thinking_ends = frozenset(closing_tag(tag[0]) for tag in THINKING_TAG.finditer(own_text))
        """The closing tags of the model's own thinking, which are those that its template or its tokenizer knows."""
        specials = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(specials | set(tokenizer.all_special_tokens), key=lambda token: (-len(token), token))
        self._special = re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")
        """Matches any special token, and nothing if the tokenizer has none."""
        self._has_checked_tools = False

    @cached_property
    def format_warning(self) -> str | None:
        """A warning if calls may not be read as the template writes them, which is how the model will."""
        fitting, unreadable = self._template_formats.fitting, self._template_formats.unreadable
        if unreadable:
            return (
                f"The chat template writes calls in a format that cannot be read, so they will not be found: "
                f"{unreadable:.200} Show the model another format in the prompt, and name that in {_FORMAT_KEY}."
            )
        if fitting and self.call_format not in fitting:
            return (
                f"The chat template writes calls in another way than {_FORMAT_KEY}={self.settings.format}. Both are "
                "read. Set it to auto, unless the prompt shows the model that format."
            )
        return None

    def warn_of_lost_tools(self, tools: list[Any]) -> None:
        """Warn, once, if the model cannot see the tools that an agent's request offers, or its calls cannot be read."""
        if self._has_checked_tools:
            return
        self._has_checked_tools = True
        if self.format_warning:
            logger.warning("%s", self.format_warning)
        with suppress(BadRow):  # The template needs a row's variables, or has a fault that the request will run into.
            if self.template.ignores(tools):
                logger.warning(
                    "The agent offers tools, but the chat template ignores `tools=`. Describe them in the agent's "
                    "prompt, or give another template in actor_rollout_ref.model.custom_chat_template."
                )

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def text_of(self, turn: Turn) -> str:
        """Decode a turn's answer, without special tokens or the template's end of turn, which may be plain text."""
        text = self.tokenizer.decode(turn.answer.tokens, skip_special_tokens=True)
        return text.removesuffix(self.without_special_tokens(self._sampled_end(turn)))

    def raw_text_of(self, turn: Turn) -> str:
        """Decode a turn's answer with its special tokens, but without the end of turn."""
        tokens = turn.answer.tokens
        if end := self._sampled_end(turn):
            return self.decode(tokens).removesuffix(end)
        return self.decode(tokens[:-1] if tokens[-1] in self.end_token_ids else tokens)

    def parse(self, turn: Turn, before: str, opening: str, tools: list[Any]) -> ParsedReply:
        """Return the thinking, the text and the calls of a reply, without special tokens.

        `opening` is the start of the reply, which precedes the turn's answer, and `before` is the text before that.
        """
        ends_with_own_token = turn.answer.tokens[-1] in self.end_token_ids  # Then a limit has cut nothing off.
        is_cut = turn.finish_reason == "length" and not ends_with_own_token
        reply = RawReply(opening + self.raw_text_of(turn), before, is_cut, self.thinking_ends)
        candidates = [call_format.parse(reply, argument_schemas(tools)) for call_format in self._formats]
        with_valid_call = (each for each in candidates if any(not call.mistake for call in each.calls))
        without_calls = candidates[self._formats.index(self._own_format)]
        parsed = next(with_valid_call, candidates[0] if candidates[0].calls else without_calls)
        content, reasoning = map(self.without_special_tokens, (parsed.content, parsed.reasoning))
        if parsed.text == reply.text:  # Nothing was taken out, so the tokenizer can tell which tokens are special.
            text = self.without_special_tokens(opening) + self.text_of(turn)
        else:
            text = self.without_special_tokens(parsed.text)
        if (with_thinking := parsed.content_with_thinking) is not None:
            with_thinking = self.without_special_tokens(with_thinking)
            parsed = replace(parsed, content_with_thinking=with_thinking.strip() if parsed.calls else with_thinking)
        return replace(parsed, text=text, content=content.strip() if parsed.calls else content, reasoning=reasoning)

    def without_special_tokens(self, text: str) -> str:
        return self._special.sub("", text)

    def escape_special_tokens(self, text: str) -> str:
        """Escape special tokens in a tool's text with a zero-width space, so that the text cannot end a turn."""
        return self._special.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)

    def continuation(
        self, turn: Turn, reply: Message, messages: list[Message], variables: Variables, limit: int, images: Images
    ) -> tuple[str, ModelInput | None] | None:
        """Return the text and the tokens that show the model `messages` after its `turn`, which gave `reply`.

        Returns None if the template cannot append them. Only the tokens are None if the text is far over `limit`.
        """
        text = self.template.following(reply, messages, self.end_token_ids, variables, images)
        if text is None:
            return None
        hand_over, end = self._own_format.stop, self.template.turn_ends.end
        has_results = bool(messages) and messages[0]["role"] == "tool"
        if has_results and end and text.startswith(end) and self.decode(turn.answer.tokens[-1:]) == hand_over:
            text = f"{hand_over}{text.removeprefix(end)}"  # Llama ends a call with another token than its template.
        return text, self.template.encode_following(text, self._overlap(turn, text).covered, limit, images)

    def _sampled_end(self, turn: Turn) -> str:
        """Return the part of the template's end of turn that the model wrote itself."""
        return self._overlap(turn, self.template.turn_ends.before_user).sampled

    def _overlap(self, turn: Turn, following: str) -> Overlap:
        tokens = turn.answer.tokens
        has_stopped = turn.finish_reason == "stop" or tokens[-1] in self.end_token_ids
        return self.template.turn_ends.overlap(tokens, has_stopped, following)


def argument_schemas(tools: list[Any]) -> Schemas:
    """Return the schema of each tool's arguments, by the tool's name."""
    functions = [tool.get("function", tool) for tool in tools]
    return {function["name"]: function.get("parameters") or {} for function in functions}
