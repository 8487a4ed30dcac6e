"""A tool that runs the model's Python in a subprocess, with limits on time, memory and output.

This is not a sandbox: the code can read, write and reach whatever you can. For real work, use a container or a service.
"""

import os
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

SECONDS, MEMORY_BYTES, FILE_BYTES, SHOWN_BYTES = 5, 512 * 2**20, 2**20, 1000


def python(code: str) -> str:
    """Run a Python program, and return what it prints.

    Args:
        code: The whole program.
    """
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        (script := Path(folder, "main.py")).write_text(code, errors="replace")
        # Python reads the program from stdin, so that tracebacks do not name the random folder.
        with script.open() as source:
            process = subprocess.Popen(
                [sys.executable, "-S", "-u", "-"],
                stdin=source,
                stdout=output,
                stderr=output,
                cwd=folder,
                env={"PYTHONHASHSEED": "0"},
                preexec_fn=_limit,
                start_new_session=True,
            )
        try:
            process.wait(SECONDS)
        except subprocess.TimeoutExpired:
            return f"The program did not end within {SECONDS} s."
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return output.read(SHOWN_BYTES).decode(errors="replace")


def _limit() -> None:
    limits = {resource.RLIMIT_CPU: SECONDS + 1, resource.RLIMIT_AS: MEMORY_BYTES, resource.RLIMIT_FSIZE: FILE_BYTES}
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
