"""Opens paths, globs, folders and fsspec URLs, as one source for each file."""

import glob
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from verl_ext.core.errors import UserError
from verl_ext.data.image_cells import Folder
from verl_ext.data.readers.formats import format_of, read_file
from verl_ext.data.sources.base import SourceContext, StoredSource, TaskSource
from verl_ext.data.sources.folders import shards


def open_files(pattern: str, context: SourceContext) -> list[TaskSource]:
    """Read the files that one entry names. Those of a glob or a folder come in the order of their names."""
    with _reading(pattern):
        system, path = fsspec.core.url_to_fs(pattern)
        files = _files(system, path, pattern)
    tables = []
    for path, name in files.items():
        with _reading(name):
            tables.append(read_file(system, path, name, context.headings, context.notes))
    empty = [table.name for table in tables if not len(table)]
    if len(empty) == len(tables):
        raise UserError(f"{pattern} has no rows. Add some, or leave it out.")
    if empty:
        context.notes.append(f"{pattern}: skipped {len(empty)} file(s) with no rows (first: {empty[0]}).")
    remote = None if isinstance(system, LocalFileSystem) else system
    folders = (Folder(posixpath.dirname(path), remote) for path in files)
    return [StoredSource(table, folder) for table, folder in zip(tables, folders, strict=True) if len(table)]


def _files(system: Any, path: str, pattern: str) -> dict[str, str]:
    """Map the path of each file that matches to its name in messages."""

    def name(file: str) -> str:
        if file == path:
            return pattern
        return system.unstrip_protocol(file) if "://" in pattern else file

    files: list[str] = []
    is_glob = glob.has_magic(path) and not system.exists(path)  # a real file's name may have brackets
    for match in sorted(system.glob(path)) if is_glob else [path]:
        is_folder = not system.isfile(match) and system.isdir(match)  # over HTTP any page passes for a folder
        files += shards(system, match, name(match)) if is_folder else [match]
    if not files:
        raise FileNotFoundError
    return {file: name(file) for file in files}


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turn any failure to read a file into a message that names it."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"No data file matches '{name}' (from {Path.cwd()}). {_advice(name)}") from None
    except Exception as error:  # every file system and codec has its own exceptions
        raise UserError(f"Cannot read {name}: {error}. Check that it is whole and within reach.") from None


def _advice(name: str) -> str:
    hub = re.fullmatch(r"(?:hf://)?(\w[\w.-]*/)?(\w[\w.-]*)", name)  # such as `openai/gsm8k` or `gsm8k`
    if not hub or format_of(name)[0]:
        return "Check the path."
    repository = f"{hub[1] or 'OWNER/'}{hub[2]}"
    return (
        f"If it is a data set on the Hugging Face hub, write hub://{repository}/train, or name its files, as in "
        f"hf://datasets/{repository}/FOLDER/train-*.parquet. Otherwise check the path."
    )
