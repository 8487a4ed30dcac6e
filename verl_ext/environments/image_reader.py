"""Taking in the images of an agent's tools and messages. Each is checked here, so that no engine gets a bad one."""

import asyncio
import logging
import threading
from collections import OrderedDict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from verl_ext.config.changes import READS_IMAGES
from verl_ext.config.settings import DataSettings
from verl_ext.core.content import Parts, images_among, is_image, marked, read_image, with_texts_joined
from verl_ext.core.errors import UserError
from verl_ext.core.images import BadImage, Image, Images
from verl_ext.data.cells import BadRow
from verl_ext.data.chat_template import ChatTemplate
from verl_ext.data.vision_families import why_no_images

logger = logging.getLogger(__name__)
_REMEMBERED_DIGESTS = 2**16
"""How many checked images are remembered. An agent sends its images again with each request."""


class ImageReader:
    """Checks the images that reach one rollout worker. It decodes them on threads, so that other episodes go on."""

    def __init__(self, settings: DataSettings, template: ChatTemplate) -> None:
        self._settings, self._template = settings, template
        self.reads_images = bool(settings.model.reads_images)
        self._checked: OrderedDict[str, None] = OrderedDict()
        self._lock = threading.Lock()  # for the processor and `_checked`
        self._has_warned = False

    @cached_property
    def why_not(self) -> str:
        """Why the run reads no images, and the fix."""
        if reason := why_no_images(self._settings.model):
            return f"{reason}. Name a model that reads images, or leave them out."
        try:
            _ = self._template.processor
        except UserError as error:
            return f"the model's processor is missing. {error}"
        return f"{READS_IMAGES} is false, or was when the run began. Set it to true, or leave them out."

    def warn_of_unread_images(self, who: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s returned an image, which the model does not see: %s", who, self.why_not)

    async def check(self, images: Iterable[Image]) -> None:
        """Raise `BadImage` unless the model can read all of these."""
        await asyncio.to_thread(self._check, list(images))

    async def read_messages(self, messages: list[Any]) -> tuple[list[Any], Images]:
        """Return an agent's messages with marks in place of their blocks with images, and those images.

        Raises `BadRow` for an image that cannot be used, and for video, audio and files.
        """
        if any(is_image(block) for message in messages for block in _blocks_of(message)):
            return await asyncio.to_thread(self._read_messages, messages)
        return self._read_messages(messages)

    def _read_messages(self, messages: list[Any]) -> tuple[list[Any], Images]:
        read = []
        images: dict[str, Image] = {}
        for number, message in enumerate(messages, 1):
            try:
                parts = self._parts_of(message)
            except BadImage as error:
                raise BadRow(f"An image in message {number} cannot be used: {error}") from None
            if images_among(parts) and message.get("role") == "assistant" and number == len(messages):
                raise BadRow("The model cannot continue a message that has an image. Put that in a user's message.")
            images |= {image.digest: image for image in images_among(parts)}
            read.append(message | {"content": marked(parts)} if parts and self.reads_images else message)
        return read, images

    def _parts_of(self, message: Any) -> Parts:
        if isinstance(message, dict) and isinstance(message.get("content"), str):
            return [message["content"]]
        blocks = _blocks_of(message)
        if not self.reads_images and any(map(is_image, blocks)):
            raise BadImage(self.why_not)
        parts = with_texts_joined(list(map(_part_of, blocks)), "\n")
        self._check(images_among(parts))
        return parts

    def _check(self, images: list[Image]) -> None:
        for image in (image for image in images if image.digest not in self._checked):
            image.require_at_most(self._settings.max_image_pixels)
            image.open()
            with self._lock:
                self._template.processor.expansion(image.size)  # which it remembers for tokenising
                self._checked[image.digest] = None
                if len(self._checked) > _REMEMBERED_DIGESTS:
                    self._checked.popitem(last=False)


def _blocks_of(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list) else []


def _part_of(block: Any) -> str | Image:
    match block:
        case str():
            return block
        case _ if is_image(block):
            return read_image(block)
        case {"text": str(text)} if block.get("type") in (None, "text", "input_text", "output_text"):
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            raise BadRow(f"'messages' has a part of the type '{kind:.80}'. Only text and images are supported.")
    raise BadRow("'messages' has a part without text. Give each part a 'text', or make the content one text.")
