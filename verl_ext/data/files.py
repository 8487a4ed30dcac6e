"""Finds data files and reads each into a Table."""

import glob
from collections.abc import Collection
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from fsspec.utils import infer_compression

from verl_ext.data import addition
from verl_ext.data.table import BATCH_ROWS, MAX_DEPTH, MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, Table, is_list, is_text
from verl_ext.data.text_files import decode, read_csv, read_json
from verl_ext.errors import UserError


def read_tables(patterns: list[str], headings: Collection[str], notes: list[str]) -> list[Table]:
    """Read the files in the order given, the matches of a glob by name. `headings` help to find a CSV header."""
    tables = []
    for pattern in patterns:
        if pattern in addition.NAMES:
            tables.append(addition.addition_table(pattern))
            continue
        if pattern.startswith("builtin://"):
            raise UserError(f"There is no data set '{pattern}'. The built-in ones: {', '.join(addition.NAMES)}.")
        try:
            system, path = fsspec.core.url_to_fs(pattern)
            is_glob = glob.has_magic(path) and not system.isfile(path)
            paths = sorted(system.glob(path)) if is_glob else [path]
            if not paths:
                raise FileNotFoundError
            for path in paths:
                name = pattern if not is_glob else system.unstrip_protocol(path) if "://" in pattern else path
                tables.append(_read(system, path, name, headings, notes))
        except UserError:
            raise
        except FileNotFoundError:
            raise UserError(f"No data file matches '{pattern}' (from {Path.cwd()}). Check the path.") from None
        except Exception as error:  # every file system and codec has errors of its own
            raise UserError(f"Cannot read {pattern}: {error}. Check that it is whole and within reach.") from None
    return tables


def _read(system: Any, path: str, name: str, headings: Collection[str], notes: list[str]) -> Table:
    plain = path.partition("?")[0].lower()
    compression = infer_compression(plain)
    suffix = Path(Path(plain).stem if compression else plain).suffix
    if suffix not in (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
        system.info(path)  # a wrong path is the likelier cause
        raise UserError(
            f"{name} is not a .parquet, .jsonl, .json, .csv or .tsv file. "
            "Save a spreadsheet as CSV; for a folder, give a glob such as 'folder/*.parquet'."
        )
    with system.open(path, "rb", compression=compression) as file:
        if suffix == ".parquet":
            table = _read_parquet(name, file)
        elif suffix in (".csv", ".tsv"):
            table = read_csv(name, decode(name, file.read()), headings, notes)
        else:
            table = read_json(name, decode(name, file.read()))
    if not len(table):
        raise UserError(f"{name} has no rows. Add some, or leave the file out.")
    return table


def _read_parquet(name: str, file: Any) -> Table:
    parquet = pq.ParquetFile(file, pre_buffer=False)
    schema = parquet.schema_arrow.remove_metadata()
    if any(_depth(field.type) > MAX_DEPTH for field in schema):
        raise UserError(f"{name}: {TOO_DEEP}")
    batches: list[pa.RecordBatch] = []
    for batch in parquet.iter_batches(BATCH_ROWS, use_threads=False):  # reading it whole would double the peak
        if any(_has_huge_text(cells) for cells in batch.columns):
            index = max(range(len(batch)), key=lambda index: batch.slice(index, 1).nbytes)
            raise UserError(f"{name}, row {sum(map(len, batches)) + index + 1}: {TOO_LARGE}")
        batches.append(batch)
    table = pa.Table.from_batches(batches, schema)
    return Table(name, table.select([column for column in schema.names if not column.startswith("__index_level_")]))


def _depth(kind: pa.DataType) -> int:
    return 1 + max((_depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def _has_huge_text(cells: pa.Array) -> bool:
    if pa.types.is_struct(cells.type):
        return any(map(_has_huge_text, cells.flatten()))
    if is_list(cells.type):
        return _has_huge_text(cells.flatten())
    return is_text(cells.type) and (pc.max(pc.binary_length(cells)).as_py() or 0) > MAX_ROW_BYTES
