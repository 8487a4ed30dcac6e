"""From the paths, globs, folders and URLs that the user names to a Table for each file."""

import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec

from verl_ext.core.errors import UserError
from verl_ext.data.readers import addition, lookup
from verl_ext.data.readers.folders import shards
from verl_ext.data.readers.formats import format_of, read_file
from verl_ext.data.table import Table

_BUILT_IN = dict.fromkeys(addition.NAMES, addition.addition_table) | dict.fromkeys(lookup.NAMES, lookup.lookup_table)


def read_tables(sources: list[str | Table], headings: Collection[str], notes: list[str]) -> list[Table]:
    """Read the files in the order given, those of a glob or folder by name. `headings` help to find a header."""
    found = ([own] if isinstance(own, Table) else _read_pattern(own, headings, notes) for own in sources)
    return [table for tables in found for table in tables]


def _read_pattern(pattern: str, headings: Collection[str], notes: list[str]) -> list[Table]:
    if pattern in _BUILT_IN:
        return [_BUILT_IN[pattern](pattern)]
    if pattern.startswith("builtin://"):
        raise UserError(f"There is no data set '{pattern}'. The built-in ones: {', '.join(_BUILT_IN)}.")
    with _reading(pattern):
        system, path = fsspec.core.url_to_fs(pattern)
        files = _files(system, path, pattern)
    tables = []
    for path, name in files.items():
        with _reading(name):
            tables.append(read_file(system, path, name, headings, notes))
    empty = [table.name for table in tables if not len(table)]
    if len(empty) == len(tables):
        raise UserError(f"{pattern} has no rows. Add some, or leave it out.")
    if empty:
        notes.append(f"{pattern}: skipped {len(empty)} file(s) with no rows (first: {empty[0]}).")
    return [table for table in tables if len(table)]


def _files(system: Any, path: str, pattern: str) -> dict[str, str]:
    """The path of each file, and its name in messages."""

    def name(file: str) -> str:
        return pattern if file == path else system.unstrip_protocol(file) if "://" in pattern else file

    files: list[str] = []
    for match in sorted(system.glob(path)) if glob.has_magic(path) and not system.exists(path) else [path]:
        is_folder = not system.isfile(match) and system.isdir(match)  # over HTTP any page passes for a folder
        files += shards(system, match, name(match)) if is_folder else [match]
    if not files:
        raise FileNotFoundError
    return {file: name(file) for file in files}


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"No data file matches '{name}' (from {Path.cwd()}). {_advice(name)}") from None
    except Exception as error:  # every file system and codec has errors of its own
        raise UserError(f"Cannot read {name}: {error}. Check that it is whole and within reach.") from None


def _advice(name: str) -> str:
    hub = re.fullmatch(r"(?:hf://)?(\w[\w.-]*/)?(\w[\w.-]*)", name)
    if not hub or format_of(name)[0]:
        return "Check the path."
    return (
        "If it is a data set on the Hugging Face hub, name its files, as in "
        f"hf://datasets/{hub[1] or 'OWNER/'}{hub[2]}/FOLDER/train-*.parquet; its page there lists them. "
        "Otherwise check the path."
    )
