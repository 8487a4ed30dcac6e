"""Turns messages into text and tokens: a whole prompt, or the part that follows a turn which the model sampled."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from verl_ext.config.settings import DataSettings
from verl_ext.core.errors import UserError
from verl_ext.core.images import BadImage, Images, split_at_marks
from verl_ext.core.model_input import ModelInput
from verl_ext.data.cells import BadRow
from verl_ext.data.content_blocks import images_in, with_text
from verl_ext.data.long_text import WindowedTokenizer
from verl_ext.data.processor import Processor
from verl_ext.data.rendering import SYSTEM_ROLES, Message, Renderer, WriteCall
from verl_ext.data.template_variables import RESERVED
from verl_ext.data.tool_images import with_tool_images_moved
from verl_ext.data.turn_ends import TurnEnds

Variables = dict[str, Any] | None
"""A row's variables for the chat template, which override those of the run."""
_TURN_MARK = "Q7turnends7Q"
"""The text of a dummy turn, by which its end is found in the rendered conversation."""
_LATER_MARK = "90817263540981"
"""Stands in for the text of later messages. It is digits, since a template may change the letter case."""
_DUMMY_CALL_ID = "0" * 9
"""Mistral's templates refuse an id of any other length."""
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": _TURN_MARK}


class ChatTemplate:
    """The policy's chat template, with the run's options.

    Methods that take a `limit` return None in place of tokens if the text is far over it, to save tokenising it all.
    Those that take `images` read their marks in the messages or the text as those images.
    """

    def __init__(self, settings: DataSettings, tokenizer: Any, write_call: WriteCall | None = None) -> None:
        self.tokenizer, self._model = tokenizer, settings.model
        self.is_used = bool(tokenizer.chat_template) and settings.apply_chat_template is not False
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

    @cached_property
    def processor(self) -> Processor:
        """The model's processor, which is loaded for the first image. A model without one is a `UserError`."""
        return Processor(self._model)

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        variables: Variables = None,
        dummy_turns: int = 0,
        images: Images | None = None,
    ) -> str:
        """Render a prompt. If it ends with the assistant's turn, that turn is left open for the model to continue.

        The first `dummy_turns` messages are only context, so it is no error if the template leaves them out.
        """
        options = self._options | (variables or {}) | ({"tools": tools} if tools else {})
        if len(messages) > dummy_turns and messages[-1]["role"] == "assistant":
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        text = self._render(messages, options, dummy_turns, images)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow("the prompt holds half of a Unicode surrogate pair. Remove that character.") from None
        return text

    def render_closed(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        dummy_turns: int | None = None,
        images: Images | None = None,
    ) -> str:
        """Render a finished conversation. The template may leave out the first `dummy_turns` messages, or else any."""
        options = self._options | {"add_generation_prompt": False} | ({"tools": tools} if tools else {})
        return self._render(messages, options, len(messages) if dummy_turns is None else dummy_turns, images)

    def _render(self, messages: list[Message], options: dict[str, Any], dummy_turns: int, images: Images | None) -> str:
        """Render the messages. Where the template shows no images in tools' results, a user's message brings them."""
        if not (images := images_in(messages, images or {})):
            return self._renderer.render(messages, options, dummy_turns)
        if (moved := with_tool_images_moved(messages, images)) != messages:
            with suppress(BadRow):
                return self._render_images(messages, options, dummy_turns, images)
        return self._render_images(moved, options, dummy_turns, images)

    def _render_images(self, messages: list[Message], options: dict[str, Any], dummy_turns: int, images: Images) -> str:
        """Render with the processor's template if it has one of its own, and else with the tokenizer's."""
        render = partial(self._renderer.render, dummy_turns=dummy_turns, images=images, image_token=self.processor.mark)
        source = self.processor.stock.chat_template if self._model.custom_chat_template is None else None
        if isinstance(source, str) and source != self.source and ("tools" in source or "tools" not in options):
            with suppress(BadRow):
                return render(messages, {"chat_template": source} | options)
        return render(messages, options)

    def encode(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        variables: Variables = None,
        limit: int = 2**62,
        images: Images | None = None,
    ) -> tuple[str, ModelInput | None]:
        """Return a prompt's text, and what the model reads for it."""
        text = self.render(messages, tools, variables, images=images)
        specials = self._needs_specials(text)
        prompt = self._encode(text, images, lambda text: self._windows.encode_unless_far_over(text, limit, specials))
        if prompt is not None and not prompt:
            raise BadRow("the prompt has no tokens after templating. Fix the row or the template.")
        return text, prompt

    def _encode(
        self, text: str, images: Images | None, tokenise: Callable[[str], list[int] | None]
    ) -> ModelInput | None:
        parts = split_at_marks(text, images or {})
        if all(isinstance(part, str) for part in parts):
            return None if (tokens := tokenise(text)) is None else ModelInput(tokens)
        try:
            return self.processor.encode(parts, tokenise)
        except BadImage as error:
            raise BadRow(f"an image cannot be used: {error}") from None

    def ends_of(self, text: str, first: int, last: int) -> list[int]:
        """Return the `first` tokens of a prompt, followed by its `last` tokens."""
        specials = self._needs_specials(text)
        return self._windows.first(text, first, specials) + self._windows.last(text, last, specials)

    def _needs_specials(self, text: str) -> bool:
        """Say whether the tokenizer should add special tokens. After a chat template, that would double the BOS."""
        return not (self.is_used or text.startswith(self.tokenizer.bos_token or "\0"))

    def ignores(self, tools: list[Any]) -> bool:
        """Say whether the template renders the same text with and without these tools."""
        return self.render([_QUESTION], tools) == self.render([_QUESTION])

    def ignores_variable(self, name: str) -> bool:
        return name not in RESERVED and not self._renderer.mentions(rf"\b{re.escape(name)}\b")

    @property
    def source(self) -> str:
        return self._renderer.source

    @cached_property
    def turn_ends(self) -> TurnEnds:
        """What the template writes after an assistant's turn: at the conversation's end, and before a user's turn."""
        try:
            closing = self.render_closed([_QUESTION, _ANSWER]).partition(_TURN_MARK)[2]
            with_next_turn = self._after(_ANSWER, [_QUESTION | {"content": _LATER_MARK}], None, None)
            before_user = with_next_turn.partition(_LATER_MARK)[0]
        except BadRow:  # the template needs a row's variables, or has a fault that `following` will report
            closing = before_user = ""
        return TurnEnds(self.tokenizer, closing, before_user)

    def following(
        self,
        turn: Message,
        messages: list[Message],
        stop_ids: tuple[int, ...],
        variables: Variables = None,
        images: Images | None = None,
    ) -> str | None:
        """Return the text that closes a sampled turn, shows the later `messages`, and opens the next turn.

        The messages are rendered after a dummy turn, since a template may rewrite a real one, for example by dropping
        its thinking. Returns None if the template moves a system message to the top, so that the whole conversation
        must be rendered again.
        """
        # Each way of rendering is first tried with marks in place of the texts, to see that no message goes missing.
        marked = [
            with_text(message, _LATER_MARK, images or {})
            if message["content"].strip() and not message.get("tool_calls")
            else message
            for message in messages
        ]
        count = sum(message["content"].endswith(_LATER_MARK) for message in marked)
        probe = self._after_calls(turn, marked, stop_ids, variables, images)
        if probe is not None and probe.count(_LATER_MARK) >= count:
            return self._after_calls(turn, messages, stop_ids, variables, images)
        if self._after(_ANSWER, marked, variables, images).count(_LATER_MARK) >= count:
            return self._after(_ANSWER, messages, variables, images)
        # Some message is missing from the text after the turn, so the template has moved it further up.
        if any(message["role"] in SYSTEM_ROLES for message in messages):
            return None
        raise BadRow("the chat template puts a message before the turn that it follows. Give one that keeps the order.")

    def encode_following(self, text: str, covered: int, limit: int, images: Images | None = None) -> ModelInput | None:
        """Tokenise the text from `following`, without the first `covered` characters.

        Those are the end of turn, such as `<|im_end|>`, as far as the model has sampled it itself.
        """
        return self._encode(text, images, partial(self._tokens_after, covered, limit))

    def _tokens_after(self, covered: int, limit: int, text: str) -> list[int] | None:
        # The sampled part is encoded too, since tokenizers treat the start of a text differently.
        sampled = self._windows.whole(text[:covered])
        ids = self._windows.encode_unless_far_over(text, limit + len(sampled))
        if ids is None:
            return None
        if ids[: len(sampled)] == sampled:
            return ids[len(sampled) :]
        return self._windows.whole(text[covered:])

    def _after_calls(
        self,
        turn: Message,
        messages: list[Message],
        stop_ids: tuple[int, ...],
        variables: Variables,
        images: Images | None,
    ) -> str | None:
        """Render `messages` after a dummy turn that has a tool call for each result, from the end of that turn on.

        Some templates require the calls, and close such a turn differently. Returns None if there are no tool results,
        or the template cannot render them so.
        """
        results = [message for message in messages if message["role"] == "tool"]
        if not results:
            return None
        name_of_call = {call.get("id"): call["function"]["name"] for call in turn.get("tool_calls", ())}
        calls = []
        for result in results:
            name = (
                name_of_call.get(result.get("tool_call_id"))
                or result.get("name")
                or next(iter(name_of_call.values()), "unknown")
            )
            function = {"name": name, "arguments": {"text": _TURN_MARK}}
            calls.append({"id": result.get("tool_call_id", _DUMMY_CALL_ID), "type": "function", "function": function})
        try:
            text = self._after(_ANSWER | {"content": "", "tool_calls": calls}, messages, variables, images, len(calls))
        except BadRow:
            return None
        # The text begins inside the last dummy call. Skip the rest of that, up to the first end of turn.
        ends = [*(self.tokenizer.decode([token]) for token in stop_ids), self.turn_ends.end.strip()]
        closings = [at for end in ends if end and (at := text.find(end)) >= 0]
        return text[min(closings) :] if closings else None

    def _after(
        self, turn: Message, messages: list[Message], variables: Variables, images: Images | None, marks: int = 1
    ) -> str:
        """Render `messages` after a dummy turn that has `marks` marks, and return the text after its last mark."""
        text = self.render([_QUESTION, turn, *messages], None, variables, dummy_turns=2, images=images)
        if _TURN_MARK not in text and images_in(messages, images or {}) and not turn.get("tool_calls"):
            # The template takes only lists of blocks, which the dummy turn gets once it must be shown.
            text = self.render([_QUESTION, turn, *messages], None, variables, dummy_turns=1, images=images)
        pieces = text.split(_TURN_MARK, marks)
        if len(pieces) == 1:
            raise BadRow("the chat template leaves out the assistant's earlier turns. Give one that keeps them.")
        return pieces[-1]


def with_reply(messages: list[Message], reply: Message) -> list[Message]:
    """Append the model's first turn to a prompt. If the prompt ends with a prefill, the reply continues that."""
    if messages and messages[-1]["role"] == "assistant":
        return [*messages[:-1], messages[-1] | reply | {"content": messages[-1]["content"] + reply["content"]}]
    return [*messages, reply]
