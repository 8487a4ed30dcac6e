"""Setting environment variables for the length of a `with` block."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

# These silence the libraries' logs and telemetry. TransferQueue's failures still reach us as exceptions, and it gets
# one thread because it warns on every call if it has more threads than there are cores.
QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "TQ_LOGGING_LEVEL": "CRITICAL",
    "TQ_NUM_THREADS": "1",
    "USE_HUB_KERNELS": "NO",  # Otherwise transformers would download and run code that no checkpoint records
}
_MAX_TEMPORARY_PATH_BYTES = 32  # Ray appends up to 69 more for a socket's path.


@contextmanager
def variables_set(variables: dict[str, str]) -> Iterator[None]:
    """Set the variables, and restore their former values after the block."""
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
    """Point TMPDIR and RAY_TMPDIR to a short symbolic link, if the folder that they name has a long path.

    Ray and vLLM put sockets there, and a socket's path may have 107 bytes at most. With a link, their files still go
    where the user wants them.
    """
    with ExitStack() as stack:
        for name in ("TMPDIR", "RAY_TMPDIR"):
            if len(os.fsencode(folder := os.environ.get(name, ""))) > _MAX_TEMPORARY_PATH_BYTES:
                parent = next(parent for parent in ("/tmp", "/var/tmp", "/dev/shm") if os.access(parent, os.W_OK))
                link = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent))) / "t"
                Path(folder).mkdir(parents=True, exist_ok=True)
                link.symlink_to(Path(folder).absolute())
                stack.enter_context(variables_set({name: str(link)}))
        yield
