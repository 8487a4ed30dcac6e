"""Runs each measurement in fresh processes, while this one only waits and samples their memory."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from verl_ext.system.variables import QUIET_LIBRARIES

ROOT = Path(__file__).parents[1]
TIMEOUT_S = 3 * 3600


class MeasurementFailed(Exception):
    """A measurement's process failed, or took too long."""

    pass


def _total(processes: list[psutil.Process], measure: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += measure(process)
    return total


def pss_bytes(processes: list[psutil.Process]) -> int:
    return _total(processes, lambda process: process.memory_full_info().pss)


class Watched:
    """A running measurement, with its wall time and the peak memory of its process tree."""

    def __init__(self, process: subprocess.Popen, log: Path, track_memory: bool) -> None:
        self.process, self.launched, self.peak_bytes = process, time.time(), 0
        self._log, self._track_memory, self._members, self._max_resident = log, track_memory, list[psutil.Process](), 0

    @property
    def elapsed(self) -> float:
        return time.time() - self.launched

    def peak_of(self, title: str | None) -> int:
        """Return the peak resident bytes of the process with this title, or of the root process."""
        [member, *_] = [member for member in self.family() if title is None or title in " ".join(member.cmdline())]
        status = dict(line.split(":", 1) for line in Path(f"/proc/{member.pid}/status").read_text().splitlines())
        return int(status["VmHWM"].split()[0]) * 1024

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            return [parent, *parent.children(recursive=True)]
        return []

    def until(self, condition: Callable[[], object] = lambda: False) -> None:
        """Wait until the condition holds or the process exits successfully."""
        for tick in itertools.count():
            if condition():
                return
            if (status := self.process.poll()) == 0:
                return
            if status is not None or self.elapsed > TIMEOUT_S:
                ending = "took too long" if status is None else f"ended with status {status}"
                raise MeasurementFailed(f"{' '.join(self.process.args)} {ending}\n{self._log.read_text()[-3000:]}")
            if self._track_memory:
                self._members = self.family() if tick % 20 == 0 else self._members
                self._note_peak()
            time.sleep(0.25)

    def _note_peak(self) -> None:
        """Reading PSS slows the processes down, so do it only when RSS, which is cheap to read, reaches a new high."""
        resident = _total(self._members, lambda member: member.memory_info().rss)
        if resident > 1.01 * self._max_resident:
            self._max_resident = resident
            self.peak_bytes = max(self.peak_bytes, pss_bytes(self._members))


@contextmanager
def watch(
    module: str,
    arguments: list[str],
    log: Path,
    python: str = sys.executable,
    env: dict[str, str] | None = None,
    track_memory: bool = False,
) -> Iterator[Watched]:
    """Run `python -m module` for the length of the block. With `track_memory`, record its process tree's peak PSS."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [python, "-m", module, *arguments],
            cwd=ROOT,
            env=os.environ | QUIET_LIBRARIES | {"RAY_ADDRESS": "local"} | (env or {}),
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    watched = Watched(process, log, track_memory)
    try:
        yield watched
    finally:
        family = watched.family()
        process.kill()  # a trainer's child processes end with it
        process.wait()
        psutil.wait_procs(family, timeout=10)


def allocator_variables() -> dict[str, str]:
    """Return our workers' settings of glibc's allocator, which TRL gets too."""
    from verl_ext.kernels import process_variables

    variables = process_variables("cpu", deterministic=False, trains=False, contended=False)
    return {name: value for name, value in variables.items() if name.startswith(("MALLOC", "GLIBC"))}


def call(function: str, folder: Path, *arguments: Any, **options: Any) -> dict[str, Any]:
    """Call `benchmarks.<module>.<function>` in a process of its own. Arguments and the result travel as JSON."""
    result = folder / "result.json"
    result.unlink(missing_ok=True)
    with watch(__name__, [function, json.dumps(arguments), str(result)], folder / "log", **options) as child:
        child.until()
    figures = json.loads(result.read_text())
    return figures | {"launched": child.launched} | ({"peak_bytes": child.peak_bytes} if child.peak_bytes else {})


if __name__ == "__main__":
    import importlib

    module_name, _, function_name = sys.argv[1].rpartition(".")
    measured = getattr(importlib.import_module(f"benchmarks.{module_name}"), function_name)(*json.loads(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps(measured))
