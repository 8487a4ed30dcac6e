"""Reads every image of a source once at start-up, to check it and to learn its digest and size. It keeps no pixels."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import PIL.Image

from verl_ext.core.errors import UserError
from verl_ext.core.images import Image
from verl_ext.data.cells import BadRow
from verl_ext.data.image_cells import StoredImage
from verl_ext.data.media import holds_media
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.row_images import IMAGE_TAG, entries_of, has_image_blocks, with_images_read
from verl_ext.data.sources.base import TaskSource
from verl_ext.data.table import Table, split_by_type
from verl_ext.data.tasks import TaskBuilder

DECODED_ROWS = 256
"""Of how many rows, spread evenly over all sources, the images are decoded. The others' headers are read."""
PROBED_ROWS = 2000
"""On how many rows a transform is tried, to see whether it gives images."""
_THREADS = 4
_ROWS_AT_ONCE = 64

Size = tuple[int, int]
Result = TypeVar("Result")


@dataclass
class SourceImages:
    """What start-up knows of the images of one source. A source without any has the default."""

    names: dict[int, str] = field(default_factory=dict)
    """By row, a text that is equal only for rows that show the same images."""
    sizes: dict[int, list[Size]] = field(default_factory=dict)
    """By row, the widths and heights."""
    stray_tags: list[int] = field(default_factory=list)
    """The rows that have `<image>` in their text, but no image."""

    def __bool__(self) -> bool:
        return bool(self.names)

    @property
    def digest(self) -> bytes:
        lines = (f"{index} {names}\n" for index, names in sorted(self.names.items()))
        return hashlib.sha256("".join(lines).encode()).digest()

    def add(self, index: int, images: list[StoredImage]) -> None:
        if images:
            names = (f"<{image.digest} {width}x{height}>" for image, (width, height) in images)
            self.names[index] = self.names.get(index, "") + "".join(names)
            self.sizes[index] = [stored.size for stored in images]


def find_image_columns(table: Table, roles: ColumnRoles) -> tuple[str, ...]:
    """Return the columns of the usual names, or of `data.image_key`, in which some cell holds an image."""
    is_image = entries_of if roles.settings.image_key else holds_media
    columns = filter(roles.may_hold_images, table.columns)
    return tuple(column for column in columns if any(map(is_image, _filled_cells(table, column))))


def _filled_cells(table: Table, column: str) -> Iterator[Any]:
    for cells in chain.from_iterable(map(split_by_type, table.pieces(column))):
        for start in range(0, len(cells) if cells.null_count < len(cells) else 0, _ROWS_AT_ONCE):
            yield from filter(None, cells.slice(start, _ROWS_AT_ONCE).to_pylist())


class ImageScan:
    """One pass over the images of a source. `start` is the number of its first row among all sources."""

    def __init__(self, source: TaskSource, roles: ColumnRoles, builder: TaskBuilder, start: int, share: float) -> None:
        """`share` is the part of all rows that this source has."""
        self._source, self._roles, self._builder, self._start = source, roles, builder, start
        self._rows = range(len(source.table))
        self._decoded = set(self._spread(max(round(DECODED_ROWS * share), 1)))

    def run(self, one_of_each_kind: list[int]) -> SourceImages:
        """Refuse the first row whose images are faulty. `one_of_each_kind` is what `check_table` has returned."""
        found = SourceImages()
        rows: Iterable[int] = self._rows
        if not self._builder.code:
            kinds = map(self._source.row, one_of_each_kind)
            if not self._roles.image_columns and not any(map(self._entries, kinds)):
                return found
        elif not (entries := next(filter(None, map(self._entries, map(self._row, self._probes()))), None)):
            return found
        elif any(isinstance(entry, PIL.Image.Image) for entry in entries):
            # The transform works on pixels, which is too slow for all rows. What it starts from still counts.
            rows = sorted(self._decoded | {self._first_with_images})
            for index, images in _in_threads(
                self._before_transform, ((row, self._source.row(row)) for row in self._rows)
            ):
                found.add(index, images)
        for index, (images, has_tag) in _in_threads(self._check, ((row, self._row(row)) for row in rows)):
            found.add(index, images)
            if has_tag and not images:
                found.stray_tags.append(index)
        return found

    def _spread(self, count: int) -> list[int]:
        return np.unique(np.linspace(0, len(self._rows) - 1, count).round().astype(int)).tolist()

    def _probes(self) -> Iterator[int]:
        """Yield the rows on which to try the transform. For a model that reads no images, few are worth the time."""
        columns = self._roles.image_columns
        filled = (row for row in self._rows if any(entries_of(self._source.row(row).get(name)) for name in columns))
        spread = self._spread(PROBED_ROWS if self._builder.settings.model.reads_images else 1)
        for row in chain(islice(filled, _ROWS_AT_ONCE) if columns else (), spread):
            self._first_with_images = row
            yield row

    def _row(self, index: int) -> dict[str, Any]:
        where = self._source.table.where(index)
        return self._builder.transform(self._source.row(index), 0, self._start + index, where)

    def _entries(self, row: dict[str, Any]) -> list[Any]:
        """Return what a row has in place of images, without reading any."""
        entries = [entry for name in filter(self._roles.may_hold_images, row) for entry in entries_of(row[name])]
        if not (self._roles.settings.image_key or any(map(holds_media, entries))):
            entries = []
        prompt = row.get(self._roles.prompt_column or "")
        return [*entries, prompt] if has_image_blocks(prompt) else entries

    def _read(self, row: dict[str, Any], decodes: bool, images: list[StoredImage]) -> dict[str, Any]:
        def read(entry: Any) -> Image:
            images.append(stored := self._builder.read_image(entry, self._source.folder))
            if decodes or stored.image.may_be_cut_off:
                stored.image.open()
            return stored.image

        return with_images_read(row, self._roles.image_column(row), self._roles.prompt_column, read)

    def _check(self, index: int, row: dict[str, Any]) -> tuple[list[StoredImage], bool]:
        """Return a row's images, and whether its text has `<image>` left in it."""
        images: list[StoredImage] = []
        try:
            messages = self._roles.messages(self._read(row, index in self._decoded, images))
            self._builder.require_few_images(len(images))
        except BadRow as error:
            raise UserError(f"{self._source.table.where(index)}: {error}") from None
        return images, any(IMAGE_TAG in message["content"] for message in messages)

    def _before_transform(self, index: int, row: dict[str, Any]) -> list[StoredImage]:
        images: list[StoredImage] = []
        with suppress(BadRow):  # the transform may repair it
            self._read(row, False, images)
        return images


def _in_threads(
    work: Callable[[int, dict[str, Any]], Result], rows: Iterator[tuple[int, dict[str, Any]]]
) -> Iterator[tuple[int, Result]]:
    """Yield each row's number and result, in order. Threads hide the wait for files, and hash in parallel."""
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="images") as pool:
        while some := dict(islice(rows, _ROWS_AT_ONCE)):
            yield from zip(some, pool.map(work, some, some.values()), strict=True)
