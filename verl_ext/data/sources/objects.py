"""Makes a source of rows that were handed over from Python."""

import json
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import PIL.Image
import pyarrow as pa

from verl_ext.core.errors import UserError
from verl_ext.core.images import BadImage, Image
from verl_ext.data.cells import decoded
from verl_ext.data.readers.arrow_files import checked_table
from verl_ext.data.readers.json_files import JsonRecord, table_of_records
from verl_ext.data.sources.base import StoredSource, TaskSource
from verl_ext.data.table import Table


def read_object(name: str, rows: Any) -> TaskSource:
    """Take a list of dicts, a `datasets.Dataset`, an Arrow table or a data frame, without importing its library."""
    if hasattr(rows, "with_format") and hasattr(rows, "__len__") and not isinstance(rows, Mapping):  # a Dataset
        rows = rows[:] if rows.format["type"] == "custom" else rows.with_format("arrow")[:]
        rows = _from_columns(rows) if isinstance(rows, dict) else rows  # a Dataset with a transform gives a dict
    elif hasattr(rows, "iloc") and hasattr(rows, "columns"):  # in pandas a column need not have one type
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif hasattr(rows, "__arrow_c_stream__") and hasattr(rows, "columns"):
        rows = pa.table(rows)
    images: dict[str, Image | bytes] = {}
    if isinstance(rows, pa.Table):
        table = checked_table(name, rows.schema, rows.to_batches())
    elif isinstance(rows, list | tuple):
        table = table_of_records(name, _records(name, rows, images), "row")
    else:
        split = f" Choose a part, as in {name}[{next(iter(rows))!r}]." if isinstance(rows, Mapping) and rows else ""
        raise UserError(
            f"{name} is of the type {type(rows).__name__}. Give a list of dicts, a datasets.Dataset, an Arrow table, "
            f"a DataFrame or a path.{split}"
        )
    if not len(table):
        raise UserError(f"{name} has no rows. Add some, or leave it out.")
    return _SourceWithImages(table, images) if images else StoredSource(table)


class _SourceWithImages(StoredSource):
    """Rows that held PIL images or the bytes of files. Each is kept once, and the table has its name instead."""

    def __init__(self, table: Table, images: dict[str, Image | bytes]) -> None:
        super().__init__(table)
        self._images = images

    def row(self, index: int) -> dict[str, Any]:
        return self._restored(self.table.row(index))

    def _restored(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._restored(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._restored, value))
        return self._images.get(value, value) if isinstance(value, str) else value


def _from_columns(columns: dict[str, Any]) -> Any:
    try:
        return pa.table(columns)
    except pa.ArrowException:  # as for PIL images
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _records(name: str, rows: Iterable[Any], images: dict[str, Image | bytes]) -> Iterable[JsonRecord]:
    """Pass each row through JSON, so that it is read as it would be from a JSONL file. `images` gets the images."""

    def plain(value: Any) -> Any:
        is_file = isinstance(value, bytes) and isinstance(decoded(value), bytes)
        if not (is_file or isinstance(value, PIL.Image.Image)):
            return _plain(value)
        image = Image.of(value) if is_file else Image.of_pil(value)
        stand_in = f"data:{image.mark}{'bytes' if is_file else ''}"  # as a data URL, it counts as media in the checks
        images.setdefault(stand_in, value if is_file else image)
        return stand_in

    for number, row in enumerate(rows, 1):
        try:
            text = json.dumps(row, default=plain)
        except BadImage as error:
            raise UserError(f"{name}, row {number}: an image cannot be used: {error}") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{name}, row {number}: {error}. Use text, numbers, lists and dicts.") from None
        yield JsonRecord(number, text, json.loads(text))


def _plain(value: Any) -> Any:
    """Convert a value that `json.dumps` does not know."""
    if hasattr(value, "tolist"):  # NumPy's and torch's values
        return value.tolist()
    if hasattr(value, "isoformat"):  # dates and times
        return value.isoformat()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value is of the type {type(value).__name__}")
