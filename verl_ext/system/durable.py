"""Writes that are on the disk when they return, and leave the file as it was when they fail."""

import os
import threading
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def append_durably(path: Path, content: bytes) -> None:
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(content)
        sync(path)
    except OSError:
        os.truncate(path, size)  # a full disk may have taken a part
        raise


def write_atomically(path: Path, text: str) -> None:
    """Whoever reads the file, also after a crash, finds the old text or the new."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)
