"""Recognises images, video and audio in a row. Prompts are text only, so the model would never see them."""

import re
from typing import Any

from verl_ext.data.cells import BadRow, decoded, is_blank, normalise_name, parse_serialised

MEDIA_NAME = re.compile(
    r"((decoded|input|question)_)?(image|img|picture|photo|figure|diagram|video|audio|multi_modal)s?"
    r"(_?\d+|_(url|path|file|filename|name|byte|data|base64)s?)?"
)
"""Names of a column or field with media, such as `images`, `image_1` or `video_url`."""
MEDIA_REFERENCE = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|svg|mp[34]|mov|avi|mkv|webm|wav|flac|ogg|m4a)\s*$|^(data:|\w+://|[\w+/]{64})",
    re.IGNORECASE,
)
"""Text that stands for media: a file name such as `cat.png`, a URL, or base64."""
TEXT_ONLY = "but prompts are text only, so the model would answer without it."


def is_media_name(name: str) -> bool:
    return MEDIA_NAME.fullmatch(normalise_name(name)) is not None


def refuse_media(name: str, value: Any) -> None:
    """Raise `BadRow` if a column or a message's field holds media, or the name of a media file."""
    is_embedded = isinstance(value, dict) and value.keys() == {"bytes", "path"}  # as the datasets library stores them
    if not is_embedded and not is_media_name(name):
        return
    value = parse_serialised(decoded(value))
    if isinstance(value, str):  # other text under such a name may be a caption, or the name of a container image
        is_media = MEDIA_REFERENCE.search(value) is not None
    else:
        is_media = isinstance(value, list | dict | bytes) and not is_blank(value)
    if is_media:
        raise BadRow(
            f"'{name}' holds an image, video or audio, {TEXT_ONLY} "
            "Remove such rows, or the column if the text is enough (a data.transform can drop it)."
        )
