"""Locking a run folder, reading its `run.json`, and taking it back to an earlier step."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from verl_ext.checkpoint import manifest, names
from verl_ext.checkpoint.migrations.run_files import upgrade_run_file
from verl_ext.checkpoint.ownership import interrupted_writes, put_aside
from verl_ext.core.errors import UserError
from verl_ext.system.durable import write_atomically


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Create the run folder and keep other runs out of it. The kernel drops the lock however this process ends."""
    if "runtime_resources" in run_dir.parts:  # where Ray unpacks a job's working directory
        raise UserError(
            f"The run folder {run_dir} lies in the job's temporary working directory, which Ray deletes. "
            "Set trainer.default_local_dir to an absolute path that every node shares."
        )
    with writing_to(run_dir):
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = (run_dir / names.LOCK).open("ab", buffering=0)
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = (run_dir / names.LOCK).read_text()
            raise UserError(
                f"{holder} is still running in {run_dir}. Stop it, or choose another trainer.default_local_dir."
            ) from None
        with writing_to(run_dir):
            lock.truncate(0)
            lock.write(f"Process {os.getpid()} on {os.uname().nodename}".encode())
        yield


@contextmanager
def writing_to(run_dir: Path) -> Iterator[None]:
    """Turn a failed write into a `UserError`. This suits writes before training, when there is no work to lose."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to {run_dir}: {error.strerror or error}. Free some space there, or choose another "
            "trainer.default_local_dir."
        ) from None


def read_run_file(run_dir: Path) -> dict[str, Any]:
    """Return the content of the folder's `run.json`. It has no `settings` if the file cannot be read."""
    try:
        content = dict(json.loads((run_dir / names.IDENTITY).read_text()))
    except (OSError, ValueError, TypeError):
        content = {}
    return upgrade_run_file(run_dir, content)


def rewind(run_dir: Path, start: int | None, keep_aside: bool) -> None:
    """Remove the checkpoints after the step `start`, or all if that is None, and what unfinished saves have left.

    With `keep_aside`, the checkpoints are renamed to `*.damaged` instead.
    """
    for partial in interrupted_writes(run_dir):
        shutil.rmtree(partial, ignore_errors=True)
    for step, folder in names.checkpoints(run_dir).items():
        if start is not None and step <= start:
            break
        if keep_aside:
            put_aside(folder, "damaged")
        else:
            manifest.remove(folder)
    (run_dir / names.LATEST).unlink(missing_ok=True)
    if remaining := names.checkpoints(run_dir):
        with suppress(OSError):  # on a full disk; a resume finds the checkpoints without this file
            write_atomically(run_dir / names.LATEST, str(max(remaining)))
