"""Reads every image of a source once at start-up, to check it and to learn its digest and size. It keeps no pixels."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import PIL.Image

from verl_ext.core.errors import UserError
from verl_ext.core.images import Image
from verl_ext.data.cells import BadRow
from verl_ext.data.image_cells import StoredImage
from verl_ext.data.image_lengths import Size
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
_REPORT_S = 15

logger = logging.getLogger(__name__)

Row = dict[str, Any]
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
    dark: set[int] = field(default_factory=set)
    """Of the rows that were decoded, those with an image of more than 8 bits that comes out almost black."""
    skipped: list[int] = field(default_factory=list)
    """The rows on which the transform was not run."""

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
    is_image = partial(_holds_image, roles)
    columns = filter(roles.may_hold_images, table.columns)
    return tuple(column for column in columns if any(map(is_image, _filled_cells(table, column))))


def _holds_image(roles: ColumnRoles, cell: Any) -> bool:
    return bool(entries_of(cell)) and (bool(roles.settings.image_key) or holds_media(cell))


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
        self._dark: set[int] = set()
        self._decoded = set(self._spread(max(round(DECODED_ROWS * share), 1)))

    def run(self, one_of_each_kind: list[int]) -> SourceImages:
        """Refuse the first row whose images are faulty. `one_of_each_kind` is what `check_table` has returned."""
        found = SourceImages(dark=self._dark)
        rows: Iterable[int] = self._rows
        if (first := self._first_with_images(one_of_each_kind)) is None:
            return found
        self._check(first, row := self._row(first))
        try:
            self._builder.template.processor  # noqa: B018  A model that reads no images is refused before all are read.
        except UserError as error:
            is_in_config = str(error).startswith("data.")
            raise (error if is_in_config else UserError(f"{self._source.table.where(first)}: {error}")) from None
        if any(isinstance(entry, PIL.Image.Image) for entry in self._entries(row)):
            # The transform works on pixels, which is too slow for all rows. What it starts from still counts.
            rows = sorted(self._decoded | {first})
            found.skipped = sorted(set(self._rows).difference(rows))
            for index, images in self._in_threads(self._before_transform, self._rows, self._source.row):
                found.add(index, images)
            found.sizes.clear()
        for index, (images, has_tag) in self._in_threads(self._check, rows, self._row):
            found.add(index, images)
            if has_tag and not images:
                found.stray_tags.append(index)
        return found

    def _first_with_images(self, one_of_each_kind: list[int]) -> int | None:
        columns = self._roles.image_columns
        filled = (row for row in self._rows if self._entries(self._source.row(row)))
        tried = chain(islice(filled, _ROWS_AT_ONCE) if columns else (), one_of_each_kind)
        if self._builder.code:  # For a model that reads no images, a search is not worth the time.
            tried = chain(tried, self._spread(PROBED_ROWS if self._builder.settings.model.reads_images else 1))
        return next((row for row in tried if self._entries(self._row(row))), None)

    def _spread(self, count: int) -> list[int]:
        return np.unique(np.linspace(0, len(self._rows) - 1, count).round().astype(int)).tolist()

    def _row(self, index: int) -> Row:
        where = self._source.table.where(index)
        return self._builder.transform(self._source.row(index), 0, self._start + index, where)

    def _entries(self, row: Row) -> list[Any]:
        """Return what a row has in place of images, without reading any."""
        cells = (row[name] for name in filter(self._roles.may_hold_images, row))
        entries = [entry for cell in cells if _holds_image(self._roles, cell) for entry in entries_of(cell)]
        prompt = row.get(self._roles.prompt_column or "")
        return [*entries, prompt] if has_image_blocks(prompt) else entries

    def _read(self, row: Row, decodes: bool, images: list[StoredImage]) -> Row:
        def read(entry: Any) -> Image:
            images.append(stored := self._builder.read_image(entry, self._source.folder))
            if decodes or stored.image.may_be_cut_off:
                stored.image.open()
            return stored.image

        return with_images_read(row, self._roles.image_column(row), self._roles.prompt_column, read)

    def _check(self, index: int, row: Row) -> tuple[list[StoredImage], bool]:
        """Return a row's images, and whether its text has `<image>` left in it."""
        images: list[StoredImage] = []
        try:
            messages = self._roles.messages(self._read(row, index in self._decoded, images))
            self._builder.require_few_images(len(images))
            if index in self._decoded and any(stored.image.uses_little_of_its_range for stored in images):
                self._dark.add(index)
        except BadRow as error:
            raise UserError(f"{self._source.table.where(index)}: {error}") from None
        return images, any(IMAGE_TAG in message["content"] for message in messages)

    def _before_transform(self, index: int, row: Row) -> list[StoredImage]:
        images: list[StoredImage] = []
        with suppress(BadRow):  # the transform may repair it
            self._read(row, False, images)
        return images

    def _in_threads(
        self, work: Callable[[int, Row], Result], indices: Iterable[int], row_at: Callable[[int], Row]
    ) -> Iterator[tuple[int, Result]]:
        """Yield each row's number and result, in order. Threads hide the wait for files, and hash in parallel."""
        remaining, reported = iter(indices), time.monotonic()
        with ThreadPoolExecutor(_THREADS, thread_name_prefix="images") as pool:
            while some := list(islice(remaining, _ROWS_AT_ONCE)):
                rows = list(map(row_at, some))  # not in the threads, since a transform seeds the global generators
                yield from zip(some, pool.map(work, some, rows), strict=True)
                if time.monotonic() > reported + _REPORT_S:
                    logger.info(
                        "%s: checked the images of %d of %d rows.", self._source.name, some[-1], len(self._rows)
                    )
                    reported = time.monotonic()
