"""Makes a source of rows that were handed over from Python."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from verl_ext.core.errors import UserError
from verl_ext.data.readers.arrow_files import checked_table
from verl_ext.data.readers.json_files import JsonRecord, table_of_records
from verl_ext.data.sources.base import StoredSource, TaskSource


def read_object(name: str, rows: Any) -> TaskSource:
    """Take a list of dicts, a `datasets.Dataset`, an Arrow table or a data frame, without importing its library."""
    if hasattr(rows, "with_format") and hasattr(rows, "__len__") and not isinstance(rows, Mapping):  # a Dataset
        rows = rows[:] if rows.format["type"] == "custom" else rows.with_format("arrow")[:]
        rows = pa.table(rows) if isinstance(rows, dict) else rows  # a Dataset with a transform gives a dict
    elif hasattr(rows, "iloc") and hasattr(rows, "columns"):  # in pandas a column need not have one type
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif hasattr(rows, "__arrow_c_stream__") and hasattr(rows, "columns"):
        rows = pa.table(rows)
    if isinstance(rows, pa.Table):
        table = checked_table(name, rows.schema, rows.to_batches())
    elif isinstance(rows, list | tuple):
        table = table_of_records(name, _records(name, rows), "row")
    else:
        split = f" Choose a part, as in {name}[{next(iter(rows))!r}]." if isinstance(rows, Mapping) and rows else ""
        raise UserError(
            f"{name} is of the type {type(rows).__name__}. Give a list of dicts, a datasets.Dataset, an Arrow table, "
            f"a DataFrame or a path.{split}"
        )
    if not len(table):
        raise UserError(f"{name} has no rows. Add some, or leave it out.")
    return StoredSource(table)


def _records(name: str, rows: Iterable[Any]) -> Iterable[JsonRecord]:
    """Pass each row through JSON, so that it is read as it would be from a JSONL file."""
    for number, row in enumerate(rows, 1):
        try:
            text = json.dumps(row, default=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{name}, row {number}: {error}. Use text, numbers, lists and dicts.") from None
        yield JsonRecord(number, text, json.loads(text))


def _plain(value: Any) -> Any:
    """Convert a value that `json.dumps` does not know."""
    if hasattr(value, "tolist"):  # NumPy's and torch's values
        return value.tolist()
    if hasattr(value, "isoformat"):  # dates and times
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value is of the type {type(value).__name__}")
