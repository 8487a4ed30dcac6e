"""Lists of content blocks, such as `[{"type": "text", "text": "Hi"}]`, which TRL's tools and `reset` may return."""

from typing import Any

_MEDIA = ("image", "image_url", "video", "audio")


def text_of_blocks(value: Any) -> str | None:
    """Return the text of a list of content blocks, or None for any other value. Raises `ValueError` for an image.

    The texts are joined as the chat templates that take such lists join them, with nothing between.

    >>> text_of_blocks([{"type": "text", "text": "4"}, {"type": "text", "text": "2"}]), text_of_blocks([4, 2])
    ('42', None)
    """
    if not (isinstance(value, list) and value and all(map(_is_block, value))):
        return None
    if media := [block["type"] for block in value if block["type"] in _MEDIA]:
        raise ValueError(f"It returned a block of the type '{media[0]}'. Only text is supported.")
    return "".join(block["text"] for block in value)


def _is_block(entry: Any) -> bool:
    kind = entry.get("type") if isinstance(entry, dict) else None
    if kind == "text":  # A record such as {"type": "text", "text": "…", "page": 3} is data, and must not lose a field.
        return entry.keys() == {"type", "text"} and isinstance(entry["text"], str)
    return kind in _MEDIA and (kind in entry or len(entry) == 1)
