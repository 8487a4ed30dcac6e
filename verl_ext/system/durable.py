"""Writes that are on the disk when they return, and leave the file as it was when they fail."""

import os
import threading
from pathlib import Path


def sync(path: Path) -> None:
    """Flush a file, or the entries of a folder, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def append_durably(path: Path, content: bytes) -> None:
    """Append all of the content, or none of it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(content)
        sync(path)
    except OSError:
        os.truncate(path, size)  # A full disk may have accepted a part of it.
        raise


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file so that a reader, even after a crash, finds either the old content or the new."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)
