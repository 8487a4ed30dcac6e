"""Lists of content blocks, such as `[{"type": "text", "text": "Hi"}]`, which TRL's tools and `reset` may return."""

from collections.abc import Iterable
from typing import Any

_REFUSED = ("video", "audio")


def text_of_blocks(value: Any) -> str | None:
    """Return the text of a list of text blocks, or None for any other value.

    The texts are joined as the chat templates that take such lists join them, with nothing between.

    >>> text_of_blocks([{"type": "text", "text": "4"}, {"type": "text", "text": "2"}]), text_of_blocks([4, 2])
    ('42', None)
    """
    if not (isinstance(value, list) and value and all(is_block(entry) and entry["type"] == "text" for entry in value)):
        return None
    return "".join(block["text"] for block in value)


def is_block(entry: Any) -> bool:
    """Tell a block from a record such as `{"type": "text", "text": "…", "page": 3}`, which must not lose a field."""
    match entry:
        case {"type": "text", "text": str()}:
            return len(entry) == 2
        case {"type": "image" | "input_image", **fields} if any(map(_is_data_url, fields.values())):
            return True
        case {"type": "image", "data": str()}:  # as MCP has it
            return "mimeType" in entry or "mime_type" in entry
        case {"type": "image" | "image_url" | "video" | "audio" as kind}:
            return kind in entry or len(entry) == 1
    return False


def refuse_video_and_audio(entries: Iterable[Any]) -> None:
    for entry in entries:
        if is_block(entry) and entry["type"] in _REFUSED:
            raise ValueError(f"It returned {entry['type']}. Only text and images are supported.")


def _is_data_url(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("data:")
