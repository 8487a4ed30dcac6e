"""Finds a row's images, in its column of images or in its messages' blocks, and puts their marks into the messages."""

from collections.abc import Callable
from typing import Any

from verl_ext.core.images import MARK, BadImage, Image
from verl_ext.data.cells import BadRow, decoded, is_null, normalise_name, parse_serialised
from verl_ext.data.content_blocks import Message
from verl_ext.data.image_cells import image_source
from verl_ext.data.messages import CONTENT_KEYS, IMAGE_SLOT, is_image_block, parse_conversation

IMAGE_NAMES = ("images", "image")
"""The usual names of the column of images."""
IMAGE_TAG = "<image>"
"""What verl's data has in a message's text for each image."""

Read = Callable[[Any], Image]
"""Turns an entry, such as a path, into an image."""


def is_image_name(column: str, image_key: str | None) -> bool:
    return normalise_name(column) in ([normalise_name(image_key)] if image_key else IMAGE_NAMES)


def entries_of(cell: Any) -> list[Any]:
    """Return the entries in a cell of the column of images, which has one or a list."""
    if isinstance(cell, str) and (cell := parse_serialised(cell)) and isinstance(cell, str):
        return [cell] if cell.strip() not in ("", "null") else []
    if isinstance(cell, list | tuple):
        return list(cell)
    is_empty = all(map(is_null, cell.values())) if isinstance(cell, dict) else is_null(cell)
    return [] if is_empty or (isinstance(cell, str) and not cell) else [cell]


def with_images_read(row: dict[str, Any], column: str | None, prompt_column: str | None, read: Read) -> dict[str, Any]:
    """Return the row with an `Image` in place of each entry, in `column` and in the prompt's blocks."""
    if column and (entries := entries_of(row.get(column))):
        images = [_read(read, entry, number, column) for number, entry in enumerate(entries, 1)]
        is_list = isinstance(row[column], list | tuple) or len(images) > 1 or normalise_name(column) == "images"
        row = row | {column: images if is_list else images[0]}
    if prompt_column and (turns := _turns_with_blocks(row.get(prompt_column))):
        numbers = iter(range(1, 2**62))

        def with_image(block: Any) -> Any:
            if not is_image_block(block) or image_source(block) is None:
                return block
            return {"type": "image", "image": _read(read, block, next(numbers), prompt_column)}

        def with_images(turn: Any) -> Any:
            return turn | {key: list(map(with_image, turn[key])) for key in keys} if (keys := _lists(turn)) else turn

        row = row | {prompt_column: list(map(with_images, turns))}
    return row


def has_image_blocks(prompt: Any) -> bool:
    return bool(_turns_with_blocks(prompt))


def _turns_with_blocks(prompt: Any) -> list[Any]:
    """Return a prompt's messages if any has an image block, and otherwise none."""
    prompt = parse_conversation(decoded(prompt) if isinstance(prompt, bytes) else prompt)
    turns = prompt if isinstance(prompt, list) else [prompt]
    blocks = (block for turn in turns for key in _lists(turn) for block in turn[key])
    return turns if any(map(is_image_block, blocks)) else []


def _lists(turn: Any) -> list[str]:
    """Return the keys under which a message has a list of blocks."""
    fields = turn.items() if isinstance(turn, dict) else ()
    return [key for key, value in fields if isinstance(value, list) and normalise_name(str(key)) in CONTENT_KEYS]


def _read(read: Read, entry: Any, number: int, column: str) -> Image:
    try:
        return read(entry)
    except BadImage as error:
        raise BadRow(f"image {number} of '{column}' cannot be used: {error}") from None


def place_images(messages: list[Message], images: list[Image], column: str | None) -> None:
    """Write the marks of a column's images into the messages.

    They go to the image blocks that hold no image, or else to the `<image>` tags, or else to the start of the first
    user message. Without any images, a tag is plain text.
    """
    texts = "\n".join(message["content"] for message in messages)
    place = IMAGE_SLOT if IMAGE_SLOT in texts or not images else IMAGE_TAG
    if not (count := texts.count(place)) and not images:
        return
    if not count and not MARK.search(texts):
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = "".join(image.mark for image in images) + first["content"]
        return
    if count != len(images):
        places = f"{IMAGE_TAG} mark(s)" if place == IMAGE_TAG else "image block(s) without an image"
        held = f"'{column}' has {len(images)} image(s)" if images else "the row has no images"
        raise BadRow(f"the prompt has {count} {places}, but {held}. Give one image for each.")
    remaining = iter(images)
    for message in messages:
        start, *rest = message["content"].split(place)
        message["content"] = start + "".join(next(remaining).mark + text for text in rest)
