"""Gives a chat template a conversation's images as content blocks, and finds them again in the text that it writes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from verl_ext.core.images import Image, Images, split_at_marks
from verl_ext.data.cells import BadRow

Message = dict[str, Any]
_SPELLED_OUT = "Q7spelled7Q"
"""Stands in for the template's image token where a text merely spells it out."""


@dataclass(frozen=True)
class ContentBlocks:
    """One way to hand messages to a template. By default they stay as they are."""

    images: Images = field(default_factory=dict)
    image_token: str = ""
    """What the template writes for an image."""
    for_text_too: bool = False
    """Whether a message without images gets a list of blocks too, as LLaVA's template needs."""

    def render(self, apply: Callable[..., str], messages: list[Message], options: dict[str, Any]) -> str:
        """Call `apply(messages, **options)`. In the result, each image has its mark again."""
        parts = [split_at_marks(message.get("content") or "", self.images) for message in messages]
        shown = [part for message_parts in parts for part in message_parts if isinstance(part, Image)]
        if self.for_text_too or shown:
            messages = list(map(self._with_blocks, messages, parts))
        if not shown:
            return apply(messages, **options)
        options = options | {"tools": self._escaped(options["tools"])} if "tools" in options else options
        first, *rest = apply(self._escaped(messages), **options).split(self.image_token)
        if len(rest) != len(shown):
            raise BadRow(
                f"the chat template shows {len(rest)} image(s) where the messages have {len(shown)}. Put images in the "
                "user's messages, or give a template that shows them in actor_rollout_ref.model.custom_chat_template."
            )
        text = first + "".join(image.mark + after for image, after in zip(shown, rest, strict=True))
        return text.replace(_SPELLED_OUT, self.image_token)

    def _with_blocks(self, message: Message, parts: list[str | Image]) -> Message:
        if not parts or not (self.for_text_too or any(isinstance(part, Image) for part in parts)):
            return message
        blocks = [{"type": "image"} if isinstance(part, Image) else {"type": "text", "text": part} for part in parts]
        return message | {"content": blocks}

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._escaped(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        return value.replace(self.image_token, _SPELLED_OUT) if isinstance(value, str) else value


def images_in(messages: list[Message], images: Images) -> dict[str, Image]:
    """Return those of `images` that the messages show."""
    parts = (part for message in messages if images for part in split_at_marks(message.get("content") or "", images))
    return {part.digest: part for part in parts if isinstance(part, Image)}


def with_text(message: Message, text: str, images: Images) -> Message:
    """Return the message with another text, and its images before that."""
    marks = (part.mark for part in split_at_marks(message["content"], images) if isinstance(part, Image))
    return message | {"content": "".join(marks) + text}
