"""Running the checks, each in a process of its own. A crash, a hang or a broken CUDA context then fails only one."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.check_gpu.models import Setup
from verl_ext.processes.tree import kill_and_wait

Check = Callable[[Setup], Iterator[str]]
"""A function that yields lines to print, and raises if the check fails."""
_LOG_LINES = 40


@dataclass(frozen=True)
class Stage:
    """Checks that run side by side."""

    deadline_s: int
    """When they must have ended, counted from the command's start. So a quick stage leaves its time to the next."""
    checks: list[tuple[Check, Setup]]
    is_needed: bool = False
    """Whether it runs whichever checks the user chose."""


def run_stages(stages: list[Stage], only: str, began: float) -> list[str]:
    """Run the checks whose names contain `only`, and return the names of those that failed."""
    failed, chosen = [], 0
    for stage in stages:
        running = []
        for check, setup in stage.checks:
            name = f"{check.__name__} ({setup.model.name})"
            if stage.is_needed or only in name:
                chosen += not stage.is_needed
                log = setup.folder / f"{name}.log"
                log.touch()
                # A fork saves the imports, but cannot use CUDA.
                context = multiprocessing.get_context("fork" if setup.device == "cpu" else "spawn")
                (process := context.Process(target=_run, args=(check, setup, name, log, began))).start()
                running.append((name, process, log))
        for name, process, log in running:
            process.join(max(began + stage.deadline_s - time.time(), 0))
            if is_late := process.is_alive():
                kill_and_wait(psutil.Process(process.pid).children(recursive=True))
                process.kill()
                process.join()
            if process.exitcode:
                failed.append(name)
                cause = f"had not ended after {stage.deadline_s} s" if is_late else "failed"
                ending = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
                print(f"{name} {cause}. Its log ends:", *ending, sep="\n    ", flush=True)
    return failed if chosen else [f"no check has '{only}' in its name"]


def _run(check: Check, setup: Setup, name: str, log: Path, began: float) -> None:
    """Print the check's lines. All other output goes to its log."""
    with os.fdopen(os.dup(1), "w") as terminal, log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
        for line in check(setup):
            print(f"[{time.time() - began:3.0f} s] {name}: {line}", file=terminal, flush=True)
