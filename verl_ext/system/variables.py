"""Environment variables, for the length of a block."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

# TransferQueue's failures reach us as exceptions, and it warns on every call if it has more threads than cores.
QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "TQ_LOGGING_LEVEL": "CRITICAL",
    "TQ_NUM_THREADS": "1",
    "USE_HUB_KERNELS": "NO",  # or transformers would download and run code that no checkpoint records
}
_LONGEST_TEMPORARY_FOLDER = 32  # bytes; Ray adds up to 69


@contextmanager
def variables_set(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def short_temporary_folder() -> Iterator[None]:
    """Ray and vLLM put sockets in the temporary folder, and a socket's path has 107 bytes at most.

    A long folder is reached through a short link, so their files stay where the user wants them.
    """
    with ExitStack() as stack:
        for name in ("TMPDIR", "RAY_TMPDIR"):
            if len(os.fsencode(folder := os.environ.get(name, ""))) > _LONGEST_TEMPORARY_FOLDER:
                place = next(place for place in ("/tmp", "/var/tmp", "/dev/shm") if os.access(place, os.W_OK))
                link = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=place))) / "t"
                Path(folder).mkdir(parents=True, exist_ok=True)
                link.symlink_to(Path(folder).absolute())
                stack.enter_context(variables_set({name: str(link)}))
        yield
