"""Chooses the reader for a file by its name, and undoes its compression."""

import zipfile
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
from fsspec.utils import infer_compression

from verl_ext.core.errors import UserError
from verl_ext.data.readers.arrow_files import read_arrow, read_parquet
from verl_ext.data.readers.csv_files import read_csv
from verl_ext.data.readers.json_files import read_json
from verl_ext.data.readers.spreadsheets import read_workbook
from verl_ext.data.readers.text_files import decode
from verl_ext.data.table import Table

SUFFIXES = {
    "parquet": (".parquet",),
    "Arrow": (".arrow", ".feather"),
    "JSON": (".jsonl", ".ndjson", ".json"),
    "CSV": (".csv", ".tsv"),
    "spreadsheet": (".xlsx", ".xlsm", ".xls", ".ods"),
}
SUFFIX_HINT = ".parquet, .arrow, .jsonl, .json, .csv, .tsv or .xlsx"


def format_of(path: str) -> tuple[str | None, str | None]:
    """Return the format and the compression that a file's name shows, each None if it shows none."""
    plain = PurePosixPath(path.partition("?")[0].lower())
    compression = "zstd" if plain.suffix in (".zst", ".zstd") else infer_compression(plain.name)
    suffix = PurePosixPath(plain.stem).suffix if compression else plain.suffix
    return next((kind for kind, suffixes in SUFFIXES.items() if suffix in suffixes), None), compression


def read_file(system: Any, path: str, name: str, headings: Collection[str], notes: list[str]) -> Table:
    """Read one file of an fsspec file system. `name` is what messages call it."""
    kind, compression = format_of(path)
    if kind is None:
        system.info(path)  # raises if the file is missing, which is the likelier mistake
        raise UserError(f"{name} is not a {SUFFIX_HINT} file. Save it as one, or give it the extension of its format.")
    if compression == "zip":  # fsspec would silently read only the archive's first file
        with system.open(path, "rb") as archive:
            members = [member for member in zipfile.ZipFile(archive).namelist() if "__MACOSX" not in member]
        if len(members) > 1:
            raise UserError(f"{name} holds {len(members)} files. Unpack it, and name them or their folder.")
    with system.open(path, "rb", compression=None if compression == "zstd" else compression) as file:
        if compression == "zstd":  # Arrow has this codec built in, where fsspec needs another package
            file = pa.BufferReader(pa.input_stream(file, compression="zstd").read())
        if kind == "JSON":
            return read_json(name, file.read(), headings, notes)
        if kind == "CSV":
            return read_csv(name, decode(name, file.read()), headings, notes)
        if not file.read(1):
            return Table(name, pa.table({}))
        file.seek(0)
        if kind == "spreadsheet":
            return read_workbook(name, file, headings, notes)
        return (read_parquet if kind == "parquet" else read_arrow)(name, file)
