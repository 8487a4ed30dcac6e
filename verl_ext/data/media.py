"""Recognises images, video and audio in a row, and refuses those that the model would never see."""

import re
from typing import Any

from verl_ext.data.cells import BadRow, decoded, is_blank, normalise_name, parse_serialised

MEDIA_NAME = re.compile(
    r"((decoded|input|question)_)?(image|img|picture|photo|figure|diagram|video|audio|multi_modal)s?"
    r"(_?\d+|_(url|path|file|filename|name|byte|data|base64)s?)?"
)
"""Names of a column or field with media, such as `images`, `image_1` or `video_url`."""
_IMAGE_SUFFIXES = "png|jpe?g|gif|webp|bmp|tiff?|avif|heic|p[bgp]m"
MEDIA_REFERENCE = re.compile(
    rf"\.({_IMAGE_SUFFIXES}|svg|mp[34]|mov|avi|mkv|webm|wav|flac|ogg|m4a)\s*$"
    r"|^(data:|\w+://|[\w+/]{64})",
    re.IGNORECASE,
)
"""Text that stands for media: a file name such as `cat.png`, a URL, or base64."""
IMAGE_FILE_NAME = re.compile(rf"\.({_IMAGE_SUFFIXES})\s*$", re.IGNORECASE)
UNSEEN = "so the model would answer without it."


def is_media_name(name: str) -> bool:
    return MEDIA_NAME.fullmatch(normalise_name(name)) is not None


def holds_media(value: Any) -> bool:
    """Say whether a cell with a name such as `image` holds media. Text may also be a caption, or name a container."""
    value = parse_serialised(decoded(value))
    if isinstance(value, str):
        return MEDIA_REFERENCE.search(value) is not None
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(holds_media(item) or not is_blank(item) for item in items)
    return not isinstance(value, int | float | None)


def refuse_media(name: str, value: Any) -> None:
    """Raise `BadRow` if a column or a message's field holds media, or the name of a media file."""
    is_embedded = isinstance(value, dict) and value.keys() == {"bytes", "path"}  # as the datasets library stores them
    if not (is_embedded or is_media_name(name)) or not holds_media(value):
        return
    remove = "emove such rows, or the column if the text is enough (a data.transform can drop it)."
    if re.search("video|audio", normalise_name(name)):
        raise BadRow(f"'{name}' holds video or audio. Only text and images are read, {UNSEEN} R{remove}")
    raise BadRow(
        f"'{name}' holds an image or other media, but is not the column of images, {UNSEEN} Name that one column "
        f"with data.image_key, or r{remove}"
    )
