"""The real commands in fresh processes, and what it takes to watch them."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from verl_ext.checkpoint.names import checkpoints
from verl_ext.processes.tree import is_alive, kill_and_wait
from verl_ext.tracking.compare import compare_runs, is_reproducible_metric

ROOT = Path(__file__).parents[1]


class Command:
    """Remembers every descendant and listening address that it sees while it waits."""

    def __init__(self, arguments, log, module="recipes.dapo", env=None, python=sys.executable, cwd=ROOT):
        self.log, self.seen, self.listeners, self._surveyed = Path(log), set(), set(), 0.0
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [python, "-m", module, *map(str, arguments)],
                cwd=cwd,
                env=os.environ | (env or {}),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        kill_and_wait(list(self.seen))

    @property
    def output(self):
        return self.log.read_text()

    def descendants(self, title=""):
        found = []
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                self.seen.add(child)
                with suppress(psutil.Error):
                    found += [child] * (title in " ".join(child.cmdline()) and is_alive(child))
        return found

    def survey(self):
        self._surveyed, ours = time.monotonic(), {self.process.pid, *(child.pid for child in self.descendants())}
        sockets = psutil.net_connections("tcp")
        self.listeners |= {s.laddr.ip for s in sockets if s.pid in ours and s.status == psutil.CONN_LISTEN}

    def until(self, condition, patience_s=600):
        deadline = time.monotonic() + patience_s
        while not condition():
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            assert self.process.poll() is None or condition(), f"ended early:\n{self.output}"
            if time.monotonic() - self._surveyed > 3:
                self.survey()
            time.sleep(0.02)

    def finish(self, status=0, patience_s=600):
        """Wait for the end, and check that it leaves nothing behind and listened on loopback alone."""
        self.until(lambda: self.process.poll() is not None, patience_s)
        assert self.process.returncode == status, self.output
        assert_ended(self.seen)
        assert self.listeners <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        return self.output


def assert_ended(processes):
    """A process takes a while to end, and Ray kills a frozen actor only after a grace period."""
    deadline = time.monotonic() + 30
    while (left := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not left, [process.cmdline() for process in left]


def run(arguments, log, status=0, patience_s=600, **options):
    with Command(arguments, log, **options) as command:
        return command.finish(status, patience_s)


def steps_done(run_dir):
    digests = Path(run_dir) / "digests.jsonl"
    return digests.read_text().count("\n") if digests.exists() else 0


def results(run_dir):
    """The bytes of the last checkpoint's tensors and of the dumps, and the metrics that must repeat."""
    last = next(iter(checkpoints(run_dir).values()))
    files = [
        *(file for file in last.rglob("*.safetensors") if file.parent.suffix != ".damaged"),
        *last.rglob("random_*"),
        *run_dir.glob("rollouts/*.jsonl"),
        *run_dir.glob("validation/*.jsonl"),
    ]
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    metrics = [{name: value for name, value in row.items() if is_reproducible_metric(name)} for row in rows]
    return {str(file.relative_to(run_dir)): file.read_bytes() for file in files} | {"metrics": metrics}


def assert_identical(first, second):
    assert compare_runs(first, second) is None, compare_runs(first, second)
    expected, actual = results(first), results(second)
    assert not (
        differing := [name for name in expected.keys() | actual.keys() if expected.get(name) != actual.get(name)]
    ), differing
