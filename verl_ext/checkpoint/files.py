"""Checksums of the files of a checkpoint."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from verl_ext.system.durable import sync

Checksums = dict[str, str]
"""SHA-256 by relative path."""


@contextmanager
def as_os_error() -> Iterator[None]:
    """safetensors and tokenizers report a full disk with errors of their own."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
        raise


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal(folder: Path, files: Iterable[Path]) -> Checksums:
    """Force the files and their folders to disk, and return their checksums."""
    checksums = {file.relative_to(folder).as_posix(): checksum(file) for file in files}
    for path in {*map(Path, checksums), *(parent for name in checksums for parent in Path(name).parents)}:
        sync(folder / path)
    return checksums


def damaged_files(folder: Path, checksums: Checksums) -> dict[str, str]:
    """Return what is wrong, by relative path."""

    def problem(name: str) -> str | None:
        try:
            return None if checksum(folder / name) == checksums[name] else f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"

    with ThreadPoolExecutor(8) as threads:
        return {name: found for name, found in zip(checksums, threads.map(problem, checksums), strict=True) if found}
