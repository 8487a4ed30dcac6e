"""The files and packages that users' code reads as it loads, so that a resume notices when one has changed."""

import hashlib
import importlib.util
import json
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from verl_ext.user_code.source import imports_in, is_installed, normalized_source

_NOT_INPUTS = (str(Path(__file__).parents[1]), "/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/usr/lib/")
_SECRET_OR_METADATA = re.compile(
    r"/\.[^/]*$|\.(env|pem|key|lock)$|\.(egg|dist)-info/|/\.(aws|config|ssh)/"
    r"|(api[_-]?key|secrets?|credentials?|password|/token)(\.\w+)?$",
    re.IGNORECASE,
)
"""Files that are never recorded: hidden files, keys and credentials, lock files, and packages' metadata."""
_MAX_BYTES_HASHED_WHOLE = 2**28
_SAMPLES = 256
_SAMPLE_BYTES = 2**16
_recordings: list[tuple[set[str], set[str]]] = []
"""For each active `recording_reads` block, the paths that were opened for reading, and those opened for writing."""
_inputs_by_recording: defaultdict[str, set[str]] = defaultdict(set)
"""The input files of each recording, by its name. They are kept, since loading a module again opens nothing."""


@dataclass(frozen=True)
class Reads:
    """The files and packages that a user's code depends on, besides its own source."""

    files: dict[str, str] = field(default_factory=dict)
    """The digest of each file, by its name without the folder, so that files may move."""
    packages: dict[str, str] = field(default_factory=dict)
    """The version of each third-party package that the code imports directly."""


@contextmanager
def recording_reads(recording_name: str) -> Iterator[None]:
    """Record, under `recording_name`, the files that Python reads within the block and does not also write."""
    _install_hook()
    read, written = set[str](), set[str]()
    recording = (read, written)
    _recordings.append(recording)
    began = time.time()
    try:
        yield
    finally:
        _recordings[:] = [other for other in _recordings if other is not recording]
        for path in read - written:
            with suppress(OSError, ValueError):
                path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
                is_input = not (is_installed(path) or path.startswith(_NOT_INPUTS) or _SECRET_OR_METADATA.search(path))
                # A file that changed during the block is an output, even if Python did not write it.
                if is_input and Path(path).is_file() and not began <= Path(path).stat().st_mtime <= time.time():
                    _inputs_by_recording[recording_name].add(path)


def reads_of(recording_names: Iterable[str], texts: Iterable[str]) -> Reads:
    """Return what was read in the named recordings, and the packages that the source `texts` import.

    Files that hold one of `texts` are left out, since the code's own digest covers them.
    """
    texts = list(texts)
    digests = defaultdict[str, set[str]](set)  # by file name, which several files may share
    known = {_digest(normalized_source(text).encode()) for text in texts}
    for path in {Path(path) for recording_name in recording_names for path in _inputs_by_recording[recording_name]}:
        with suppress(OSError):
            digests[path.name] |= {_file_digest(path)} - known
    modules = {name.partition(".")[0] for text in texts for level, name in imports_in(text) if not level}
    versions = {name: getattr(sys.modules.get(name), "__dict__", {}).get("__version__") for name in sorted(modules)}
    return Reads(
        files={name: " ".join(sorted(found)) for name, found in sorted(digests.items()) if found},
        packages={name: str(version) for name, version in versions.items() if version and _is_third_party(name)},
    )


@cache
def _install_hook() -> None:
    """Listen for every `open`. An audit hook cannot be removed, so one serves all the recordings of a process."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if _recordings and event == "open" and not isinstance(arguments[0], int):  # an int is a file descriptor
            file, flags = arguments[0], arguments[2]
            path = os.path.abspath(os.fsdecode(file))  # noqa: PTH100
            is_written = flags & (os.O_WRONLY | os.O_RDWR)
            for read, written in _recordings:
                (written if is_written else read).add(path)

    sys.addaudithook(on_event)


def _is_third_party(module: str) -> bool:
    return module not in sys.stdlib_module_names and module != "verl_ext"


def _file_digest(path: Path) -> str:
    """Hash code and JSON without their layout. Of a very large file, such as a model's, hash evenly spaced samples."""
    if (size := path.stat().st_size) > _MAX_BYTES_HASHED_WHOLE:
        with path.open("rb") as file:
            samples = (os.pread(file.fileno(), _SAMPLE_BYTES, size * n // _SAMPLES) for n in range(_SAMPLES))
            return _digest(b"%d" % size + b"".join(samples))
    content = path.read_bytes()
    with suppress(SyntaxError, ValueError, RecursionError):
        if path.suffix == ".py":
            return _digest(normalized_source(importlib.util.decode_source(content)).encode())
        if path.suffix == ".json":
            return _digest(json.dumps(json.loads(content)).encode())
    return _digest(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
