"""A group's images in the episode store. They have one key together, and each is there once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from verl_ext.core.columns import Columns, Ragged
from verl_ext.core.images import Image


class StoredImage(NamedTuple):
    """An image on its way to the learners."""

    image: Image
    features: bytes = b""
    """What the engine's frozen tower made of it, if the engine can tell. The policy's tower then need not run again."""


StoredImages = Mapping[str, StoredImage]
"""By digest."""


def as_columns(images: Sequence[StoredImage]) -> Columns:
    """Return ragged columns of bytes, with a row for each image."""
    columns = {"image_files": [stored.image.data for stored in images]}
    if any(stored.features for stored in images):
        columns["image_features"] = [stored.features for stored in images]
    return {name: Ragged.of([np.frombuffer(row, np.uint8) for row in rows]) for name, rows in columns.items()}


def from_columns(columns: Mapping[str, Any]) -> StoredImages:
    files = _rows(columns["image_files"])
    features = _rows(columns["image_features"]) if "image_features" in columns else [b""] * len(files)
    images = map(StoredImage, map(Image.of, files), features)
    return {stored.image.digest: stored for stored in images}


def _rows(column: Ragged) -> list[bytes]:
    return [row.tobytes() for row in np.split(column.values, column.offsets[1:-1])]
