"""A message's content where it meets users' code: a list of blocks, such as `{"type": "image", "image": ...}`.

Inside a run, content is text with a mark for each image. Users' code never sees a mark, and cannot write one.
"""

import base64
import io
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import PIL.Image

from verl_ext.core.images import MARK, BadImage, Image, Images, split_at_marks

Message = dict[str, Any]
Block = dict[str, Any]
Parts = Sequence[str | Image]
"""Texts and images, in the order in which the model reads them."""
_IMAGE_TYPES = ("image", "image_url", "input_image")
_URL = re.compile(r"\w+://")


def is_image(value: Any) -> bool:
    """Say whether a value is a picture, or a block that should hold one."""
    return isinstance(value, PIL.Image.Image) or (isinstance(value, dict) and value.get("type") in _IMAGE_TYPES)


def read_image(value: Any) -> Image:
    """Return the image of a picture, a file's bytes, a data URL, or a block of TRL's, OpenAI's or MCP's.

    No URL is fetched and no file is opened, since a model may have written the name.
    """
    match value:
        case PIL.Image.Image():
            return Image.of_pil(value)
        case bytes():
            return Image.of(value)
        case str() if value.startswith("data:"):
            return Image.of_data_url(value)
        case str() if _URL.match(value):
            raise BadImage("its URL is not fetched. Download it, and send it as a URL like data:image/png;base64,...")
        case {"data": str(data)}:
            return image_of_base64(data)
        case dict() if key := next((key for key in ("image", "image_url", "url", "bytes") if value.get(key)), None):
            return read_image(value[key])
    raise BadImage("its content is missing. Give a PIL image or a data URL, not a path or a file's id.")


def image_of_base64(text: str) -> Image:
    """Decode an image. Text that is no base64 gives an empty one, which is refused as any damaged image is."""
    try:
        return Image.of(base64.b64decode(text))
    except ValueError:
        return Image.of(b"")


def images_among(parts: Parts) -> list[Image]:
    return [part for part in parts if isinstance(part, Image)]


def with_texts_joined(parts: Parts, separator: str = "") -> Parts:
    """Join the texts that have no image between them."""
    joined: list[str | Image] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += [separator.join(map(str, run))] if is_text else run
    return joined


def marked(parts: Parts) -> str:
    """Return the parts as one text. What only spells a mark gets a zero-width space, so that it stays text."""
    return "".join(
        part.mark if isinstance(part, Image) else MARK.sub("<\u200bimage:\\1>", part)
        for part in with_texts_joined(parts)
    )


def without_marks(text: str, images: Images, stand_in: str) -> str:
    return "".join(stand_in if isinstance(part, Image) else part for part in split_at_marks(text, images))


def images_of(messages: Iterable[Message], images: Images) -> list[Image]:
    """Return the images that the messages show, in order, and as often as they occur."""
    return [image for message in messages for image in images_among(_parts_of(message, images))]


def trl_block(part: str | Image) -> Block:
    """Return a block as TRL and verl have it. `with_pictures` then makes PIL images of its images."""
    return {"type": "image", "image": part} if isinstance(part, Image) else {"type": "text", "text": part}


def chat_block(part: str | Image) -> Block:
    """Return a block of OpenAI's Chat Completions API."""
    return {"type": "image_url", "image_url": {"url": data_url(part)}} if isinstance(part, Image) else trl_block(part)


def responses_block(part: str | Image) -> Block:
    """Return a block of OpenAI's Responses API."""
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
    return {"type": "input_text", "text": part}


def in_blocks(
    messages: Iterable[Message], images: Images, block: Callable[[str | Image], Block], for_text_too: bool = False
) -> list[Message]:
    """Return the messages, with a list of blocks as the content of each that has an image."""

    def converted(message: Message) -> Message:
        parts = _parts_of(message, images)
        return message | {"content": list(map(block, parts))} if for_text_too or images_among(parts) else message

    return list(map(converted, messages))


def data_url(image: Image) -> str:
    """Return the image's own bytes as a URL, which therefore decodes to the same digest."""
    try:
        kind = PIL.Image.open(io.BytesIO(image.data)).get_format_mimetype()
    except (OSError, ValueError, PIL.Image.DecompressionBombError):  # Whoever reads the URL says what is wrong.
        kind = None
    return f"data:{kind or 'application/octet-stream'};base64,{base64.b64encode(image.data).decode()}"


def with_pictures(value: Any) -> Any:
    """Return a value with a PIL image in place of each `Image`. Its pixels are decoded when they are first used."""
    return _map_images(value, LazyPicture)


def with_data_urls(value: Any) -> Any:
    """Return a value with a data URL in place of each `Image`, for a server."""
    return _map_images(value, data_url)


class LazyPicture(PIL.Image.Image):
    """An `Image` as a PIL image. Like one from `PIL.Image.open`, it knows its size before `load` decodes it."""

    _undecoded: Image | None = None

    def __init__(self, image: Image) -> None:
        super().__init__()
        self._mode, self._size = "RGB", image.size  # as Pillow's manual tells its plugins to
        self._undecoded = image

    def load(self) -> Any:
        if self._undecoded:
            self.im, self._undecoded = self._undecoded.open().im, None
        return super().load()


def _parts_of(message: Message, images: Images) -> Parts:
    content = message.get("content")
    return split_at_marks(content, images) if isinstance(content, str) else []


def _map_images(value: Any, convert: Callable[[Image], Any]) -> Any:
    if isinstance(value, Image):
        return convert(value)
    if type(value) is dict:
        return {key: _map_images(item, convert) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_images(item, convert) for item in value)
    return value
