"""From messages to text and tokens: a whole prompt, or what follows a turn that the model has sampled."""

import re
from functools import cached_property
from typing import Any

from verl_ext.config.settings import DataSettings
from verl_ext.core.errors import UserError
from verl_ext.data.cells import BadRow
from verl_ext.data.long_text import WindowedTokenizer
from verl_ext.data.rendering import SYSTEM_ROLES, Message, Renderer, WriteCall
from verl_ext.data.template_variables import RESERVED
from verl_ext.data.turn_ends import TurnEnds

Variables = dict[str, Any] | None
"""A row's, for the template. They go over the run's."""
_MARK = "Q7turnends7Q"
_NEWS = "90817263540981"
"""Stands in for later messages. Digits outlast a template that changes the letter case."""
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": _MARK}


class ChatTemplate:
    """The policy's template with the run's options. Where a method takes a `limit`, tokens far over it are None."""

    def __init__(self, settings: DataSettings, tokenizer: Any, write_call: WriteCall | None = None) -> None:
        self.tokenizer, self.is_used = (
            tokenizer,
            bool(tokenizer.chat_template) and settings.apply_chat_template is not False,
        )
        self._renderer = Renderer(tokenizer, self.is_used, write_call, settings.chat_template_date)
        self._windows = WindowedTokenizer(tokenizer)
        self._options = {"add_generation_prompt": True}
        self._options |= settings.apply_chat_template_kwargs
        if (settings.apply_chat_template or settings.routing) and not self.is_used:
            cause = (
                "data.apply_chat_template is true"
                if settings.apply_chat_template
                else "An agent's turns need a chat template"
            )
            raise UserError(
                f"{cause}, but {settings.model.path} has no chat template. "
                "Unset it, or give one in actor_rollout_ref.model.custom_chat_template."
            )

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, variables: Variables = None, made_up: int = 0
    ) -> str:
        """If the assistant's turn ends the messages, it is left open for the model to go on with."""
        options = self._options | (variables or {}) | ({"tools": tools} if tools else {})
        if len(messages) > made_up and messages[-1]["role"] == "assistant":
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        text = self._renderer.render(messages, options, made_up)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow("the prompt holds half of a Unicode surrogate pair. Remove that character.") from None
        return text

    def render_closed(self, messages: list[Message]) -> str:
        """As a finished conversation, whatever the template leaves out."""
        return self._renderer.render(messages, self._options | {"add_generation_prompt": False}, len(messages))

    def encode(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        variables: Variables = None,
        limit: int = 2**62,
    ) -> tuple[str, list[int] | None]:
        text = self.render(messages, tools, variables)
        ids = self._windows.unless_far_over(text, limit, self._needs_specials(text))
        if ids == []:
            raise BadRow("the prompt has no tokens after templating. Fix the row or the template.")
        return text, ids

    def ends_of(self, text: str, first: int, last: int) -> list[int]:
        """So many of a prompt's first tokens, and so many of its last."""
        specials = self._needs_specials(text)
        return self._windows.first(text, first, specials) + self._windows.last(text, last, specials)

    def _needs_specials(self, text: str) -> bool:
        """A template writes its own special tokens; letting the tokenizer add them too would double the BOS."""
        return not (self.is_used or text.startswith(self.tokenizer.bos_token or "\0"))

    def ignores(self, tools: list[Any]) -> bool:
        return self.render([_QUESTION], tools) == self.render([_QUESTION])

    def ignores_variable(self, name: str) -> bool:
        return name not in RESERVED and not self._renderer.mentions(rf"\b{re.escape(name)}\b")

    @cached_property
    def turn_ends(self) -> TurnEnds:
        try:
            closing = self.render_closed([_QUESTION, _ANSWER]).partition(_MARK)[2]
            before_user = self._after(_ANSWER, [_QUESTION | {"content": _NEWS}], None).partition(_NEWS)[0]
        except BadRow:  # it needs a row's variables, or cannot render an episode at all, which `following` reports
            closing = before_user = ""
        return TurnEnds(self.tokenizer, closing, before_user)

    def following(
        self, turn: Message, messages: list[Message], stop_ids: tuple[int, ...], variables: Variables = None
    ) -> str | None:
        """The close of a sampled turn, the messages that follow it, and the opening of the next.

        They are rendered after a made-up turn, since a template may rewrite real ones, as by dropping their thinking.
        None if the template moves a system message up, so that the conversation must be rendered anew.
        """
        marked = [
            message | {"content": _NEWS} if message["content"].strip() and not message.get("tool_calls") else message
            for message in messages
        ]
        count = sum(message["content"] == _NEWS for message in marked)
        probe = self._after_calls(turn, marked, stop_ids, variables)
        if probe is not None and probe.count(_NEWS) >= count:
            return self._after_calls(turn, messages, stop_ids, variables)
        if self._after(_ANSWER, marked, variables).count(_NEWS) >= count:
            return self._after(_ANSWER, messages, variables)
        if any(message["role"] in SYSTEM_ROLES for message in messages):
            return None
        raise BadRow("the chat template puts a message before the turn that it follows. Give one that keeps the order.")

    def encode_following(self, text: str, covered: int, limit: int) -> list[int] | None:
        """Without the first `covered` characters, which the model has sampled."""
        # They are encoded too, so that what follows is not taken for the start of a text.
        sampled = self._windows.whole(text[:covered])
        ids = self._windows.unless_far_over(text, limit + len(sampled))
        if ids is None or ids[: len(sampled)] == sampled:
            return ids and ids[len(sampled) :]
        return self._windows.whole(text[covered:])

    def _after_calls(
        self, turn: Message, messages: list[Message], stop_ids: tuple[int, ...], variables: Variables
    ) -> str | None:
        """Some templates want a call before a result, and close such a turn in another way."""
        results = [message for message in messages if message["role"] == "tool"]
        if not results:
            return None
        named = {call.get("id"): call["function"]["name"] for call in turn.get("tool_calls", ())}
        calls = []
        for result in results:
            name = named.get(result.get("tool_call_id")) or result.get("name") or next(iter(named.values()), "unknown")
            function = {"name": name, "arguments": {"text": _MARK}}
            calls.append({"id": result.get("tool_call_id", "0" * 9), "type": "function", "function": function})
        try:
            text = self._after(_ANSWER | {"content": "", "tool_calls": calls}, messages, variables, len(calls))
        except BadRow:
            return None
        ends = [*(self.tokenizer.decode([token]) for token in stop_ids), self.turn_ends.end.strip()]
        closings = [at for end in ends if end and (at := text.find(end)) >= 0]
        return text[min(closings) :] if closings else None

    def _after(self, turn: Message, messages: list[Message], variables: Variables, marks: int = 1) -> str:
        pieces = self.render([_QUESTION, turn, *messages], None, variables, made_up=2).split(_MARK, marks)
        if len(pieces) == 1:
            raise BadRow("the chat template leaves out the assistant's earlier turns. Give one that keeps them.")
        return pieces[-1]


def with_reply(messages: list[Message], reply: Message) -> list[Message]:
    """The conversation after the model's first turn, which may have gone on with the prompt's last message."""
    if messages and messages[-1]["role"] == "assistant":
        return [*messages[:-1], messages[-1] | reply | {"content": messages[-1]["content"] + reply["content"]}]
    return [*messages, reply]
