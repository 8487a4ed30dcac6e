"""Reads parquet and Arrow files, without the metadata of the library that wrote them."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from verl_ext.core.errors import UserError
from verl_ext.data.table import BATCH_ROWS, MAX_DEPTH, MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, Table, is_list, is_text

_BINARY_BATCH_ROWS = 128
"""Few enough that their images stay below the 2 GiB that one of Arrow's arrays holds."""


def read_parquet(name: str, file: Any) -> Table:
    parquet = pq.ParquetFile(file, pre_buffer=False)
    # Reading it at once would double the peak memory.
    rows = _BINARY_BATCH_ROWS if "binary" in str(parquet.schema_arrow.types) else BATCH_ROWS
    return checked_table(name, parquet.schema_arrow, parquet.iter_batches(rows, use_threads=False))


def read_arrow(name: str, file: Any) -> Table:
    """Read Arrow's IPC file format, or its stream format, which the datasets library saves."""
    content = file.read()
    whole = (pa.ipc.open_file if content.startswith(b"ARROW1") else pa.ipc.open_stream)(content).read_all()
    return checked_table(name, whole.schema, whole.to_batches())


def checked_table(name: str, schema: pa.Schema, source: Iterable[pa.RecordBatch]) -> Table:
    """Make a table of Arrow batches, and refuse rows that are too large or nested too deeply."""
    if any(_depth(field.type) > MAX_DEPTH for field in schema):
        raise UserError(f"{name}: {TOO_DEEP}")
    batches: list[pa.RecordBatch] = []
    for batch in source:
        if any(_has_huge_text(cells) for cells in batch.columns):
            index = max(range(len(batch)), key=lambda index: batch.slice(index, 1).nbytes)
            raise UserError(f"{name}, row {sum(map(len, batches)) + index + 1}: {TOO_LARGE}")
        batches.append(batch)
    table = pa.Table.from_batches(batches, schema.remove_metadata())
    table = table.select([column for column in schema.names if not column.startswith("__index_level_")])
    return Table(name, table, class_columns=_class_columns(schema))


def _class_columns(schema: pa.Schema) -> tuple[str, ...]:
    """They only lead to a warning, so metadata that cannot be read names none."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return tuple(name for name, kind in features.items() if isinstance(kind, dict) and "names" in kind)
    except (KeyError, TypeError, ValueError, AttributeError):
        return ()


def _depth(kind: pa.DataType) -> int:
    return 1 + max((_depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def _has_huge_text(cells: pa.Array) -> bool:
    if pa.types.is_struct(cells.type):
        return any(map(_has_huge_text, cells.flatten()))
    if is_list(cells.type):
        return _has_huge_text(cells.flatten())
    return is_text(cells.type) and (pc.max(pc.binary_length(cells)).as_py() or 0) > MAX_ROW_BYTES
