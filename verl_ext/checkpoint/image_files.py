"""The images in a run folder: the thumbnails of its dumps, and the originals of its episode record.

Each is stored once, under its digest, and belongs to all the steps whose lines name it.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from verl_ext.checkpoint import names
from verl_ext.core.images import Image
from verl_ext.core.thumbnails import HEADER_BYTES, is_thumbnail

_DIGEST = re.compile(r"[0-9a-f]{32}")
_NAMED_DIGEST = re.compile(rb'"digest": ?"([0-9a-f]{32})"')
"""Finds the images of a line in a dump or a record, without parsing all its tokens."""


def stored_images(run_dir: Path) -> list[Path]:
    """Return the image files that a run wrote. A user may keep pictures in a folder of the same name."""
    recorded = [path for path in (run_dir / names.RECORDED_IMAGES).glob("*") if _DIGEST.fullmatch(path.name)]
    thumbnails = [path for path in (run_dir / names.THUMBNAILS).glob("*.jpg") if _read_thumbnail(path, HEADER_BYTES)]
    return sorted(path for path in recorded + thumbnails if _DIGEST.fullmatch(path.stem))


def unused_images(run_dir: Path, kept: Iterable[Path]) -> list[Path]:
    """Return the image files that none of these dumps and records names."""
    if not (stored := stored_images(run_dir)):
        return []
    used = set()
    for path in kept:
        place = names.thumbnail if path.parent.parent == run_dir else names.recorded_image
        with path.open("rb") as lines:
            used |= {run_dir / place(digest) for line in lines for digest in _digests_in(line)}
    return [path for path in stored if path not in used]


def recorded_images(run_dir: Path, line: str) -> dict[str, Image]:
    """Return the stored images that a record's line names. Each has the digest of what its file holds now."""
    images = []
    for digest in _digests_in(line.encode()):
        with suppress(OSError):  # The prompt's images are not stored. The replay reports any other that it lacks.
            images.append(Image.of((run_dir / names.recorded_image(digest)).read_bytes()))
    return {image.digest: image for image in images}


def read_thumbnail(run_dir: Path, digest: str) -> bytes | None:
    """Return an image's thumbnail, if a run has written one."""
    return _read_thumbnail(run_dir / names.thumbnail(digest), -1) if _DIGEST.fullmatch(digest) else None


def _read_thumbnail(path: Path, size: int) -> bytes | None:
    with suppress(OSError), path.open("rb") as file:
        return content if is_thumbnail(content := file.read(size)) else None
    return None


def _digests_in(line: bytes) -> set[str]:
    return {digest.decode() for digest in _NAMED_DIGEST.findall(line)}
