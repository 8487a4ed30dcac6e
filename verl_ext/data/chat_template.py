"""From messages to text and tokens: a whole prompt, or what follows a turn that the model has sampled."""

from typing import Any

from verl_ext.config.settings import PromptSettings
from verl_ext.core.errors import UserError
from verl_ext.data.cells import BadRow
from verl_ext.data.tokenizer import fixed_date

Message = dict[str, Any]
_MARK = "Q7turnends7Q"
_QUESTION = {"role": "user", "content": "?"}


class ChatTemplate:
    def __init__(self, settings: PromptSettings, tokenizer: Any) -> None:
        self.tokenizer, self.is_used = tokenizer, bool(tokenizer.chat_template) and settings.chat is not False
        self._options = {"add_generation_prompt": True} | fixed_date(settings.template_date)
        self._options |= settings.template_variables | {"tokenize": False}
        if (settings.chat or settings.casting) and not self.is_used:
            cause = "data.apply_chat_template is true" if settings.chat else "An agent's turns need a chat template"
            raise UserError(
                f"{cause}, but {settings.model.path} has no chat template. "
                "Unset it, or give one in actor_rollout_ref.model.custom_chat_template."
            )

    def render(self, messages: list[Message], tools: list[Any] | None = None, prefills: bool = False) -> str:
        if not self.is_used:
            return "\n\n".join(message["content"] for message in messages)
        options = self._options | ({"tools": tools} if tools else {})
        if prefills:
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        try:
            return self.tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # templates raise whatever they like
            raise BadRow(f"the chat template fails: {error}. Fix the messages or the template.") from None

    def encode(
        self, messages: list[Message], tools: list[Any] | None = None, prefills: bool = False
    ) -> tuple[str, list[int]]:
        text = self.render(messages, tools, prefills)
        if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
            raise BadRow("the prompt holds half of a Unicode surrogate pair. Remove that character.")
        # A template writes its own special tokens; letting the tokenizer add them too would double the BOS.
        has_specials = self.is_used or text.startswith(self.tokenizer.bos_token or "\0")
        ids = self.tokenizer.encode(text, add_special_tokens=not has_specials, verbose=False)
        if not ids:
            raise BadRow("the prompt has no tokens after templating. Fix the row or the template.")
        return text, ids

    def ignores(self, tools: list[Any]) -> bool:
        return self.render([_QUESTION], tools) == self.render([_QUESTION])

    def sequel(
        self, turn: Message, last_token: int, messages: list[Message], stop_ids: tuple[int, ...]
    ) -> tuple[str, list[int]]:
        """The close of a sampled turn, the messages that follow it, and the opening of the next.

        They are rendered after a made-up turn, since a template may rewrite real ones, as by dropping their thinking.
        """
        text = self._after_calls(turn, messages, stop_ids)
        if text is None:
            text = self._after({"role": "assistant", "content": _MARK}, messages)
        ending = self.tokenizer.decode([last_token]) if last_token in stop_ids else ""
        is_closed = bool(ending) and text.lstrip().startswith(ending)
        text = text.lstrip() if is_closed else text
        # The sampled end of the turn is encoded too, so that what follows is not taken for the start of a text.
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return text, ids[1:] if is_closed and ids[0] == last_token else ids

    def _after_calls(self, turn: Message, messages: list[Message], stop_ids: tuple[int, ...]) -> str | None:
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
            text = self._after({"role": "assistant", "content": "", "tool_calls": calls}, messages, len(calls))
        except BadRow:
            return None
        closings = [at for token in stop_ids if (at := text.find(self.tokenizer.decode([token]))) >= 0]
        return text[min(closings) :] if closings else None

    def _after(self, turn: Message, messages: list[Message], marks: int = 1) -> str:
        prefills = bool(messages) and messages[-1]["role"] == "assistant"
        pieces = self.render([_QUESTION, turn, *messages], prefills=prefills).split(_MARK, marks)
        if len(pieces) == 1:
            raise BadRow("the chat template leaves out the assistant's earlier turns. Give one that keeps them.")
        return pieces[-1]


def with_reply(messages: list[Message], reply: Message) -> list[Message]:
    """The conversation after the model's first turn, which may have gone on with the prompt's last message."""
    if messages and messages[-1]["role"] == "assistant":
        return [*messages[:-1], messages[-1] | reply | {"content": messages[-1]["content"] + reply["content"]}]
    return [*messages, reply]
