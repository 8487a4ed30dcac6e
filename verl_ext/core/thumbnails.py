"""The small copies of images that the dumps keep and the report shows."""

import io

import PIL.Image

from verl_ext.core.images import Image

LONGEST_SIDE = 256
_COMMENT = b"verl-ext thumbnail"
HEADER_BYTES = 64
"""`is_thumbnail` needs only so much of a file."""


def thumbnail_of(image: Image) -> bytes:
    """Return a JPEG that has the image's look and nothing else of its file, such as where a photo was taken."""
    picture = image.open()
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE), PIL.Image.Resampling.LANCZOS)
    picture.info = {}
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80, optimize=True, comment=_COMMENT)
    return file.getvalue()


def is_thumbnail(content: bytes) -> bool:
    """Say whether `thumbnail_of` wrote this file."""
    return content.startswith(b"\xff\xd8") and _COMMENT in content[:HEADER_BYTES]
