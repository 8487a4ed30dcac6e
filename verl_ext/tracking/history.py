"""The JSONL files of a run folder: reading them, appending to them, and rewinding them for a resume."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from verl_ext.checkpoint.names import METRICS
from verl_ext.core.errors import UserError
from verl_ext.system.durable import append_durably, write_atomically
from verl_ext.tracking.backlog import Backlog

Row = dict[str, Any]
"""One parsed line of a JSONL file."""


def is_finite(value: object) -> bool:
    return isinstance(value, (float, int)) and math.isfinite(value)


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the objects in a JSONL file, if it exists. A line cut short by a crash or a running write is skipped."""
    try:
        file = path.open("rb")
    except FileNotFoundError:  # a resume may delete the file at any moment
        return
    with file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict):
                yield row


def read_steps(path: Path) -> Iterator[Row]:
    """Yield the rows that have a step number."""
    return (row for row in read_rows(path) if isinstance(row.get("step"), int))


def dump_files(folder: Path) -> dict[int, Path]:
    """Return the `<step>.jsonl` files of a folder by step, in order."""
    return dict(sorted((int(path.stem), path) for path in folder.glob("*.jsonl") if path.stem.isdecimal()))


def require_run(run_dir: Path) -> None:
    if not (run_dir / METRICS).is_file():
        raise UserError(f"{run_dir} is not a run folder: it has no {METRICS}. Give a run's trainer.default_local_dir.")


class StepLog:
    """A JSONL file with one line for each step, in order, such as metrics.jsonl. Writes go through a `Backlog`."""

    def __init__(self, path: Path, keep_through: int | None, backlog: Backlog) -> None:
        """Rewind the file to step `keep_through`, or empty it if that is None."""
        self._path = path
        self._backlog = backlog
        self._last_step = -1
        lines = []
        if keep_through is not None:
            for row in read_steps(path):
                if self._last_step < row["step"] <= keep_through:
                    self._last_step = row["step"]
                    lines.append(self._line(self._last_step, row))
        backlog.add_change(lambda: write_atomically(path, "".join(lines)))

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Append a step. If it is the last step again, merge `values` into its line."""
        if step < self._last_step:
            raise ValueError(f"Step {step} was logged after step {self._last_step}.")
        if step == self._last_step:
            self._backlog.add_change(lambda: self._merge(step, values))
        else:
            self._backlog.add_change(lambda: append_durably(self._path, self._line(step, values).encode()))
        self._last_step = step

    def _merge(self, step: int, values: Mapping[str, Any]) -> None:
        """Add values to the last line. The rewrite is atomic, so a crash cannot lose a line that a checkpoint needs."""
        *earlier, last = self._path.read_text(encoding="utf-8").splitlines(keepends=True)
        write_atomically(self._path, "".join(earlier) + self._line(step, {**json.loads(last), **values}))

    @staticmethod
    def _line(step: int, values: Mapping[str, Any]) -> str:
        """Format a line: the step first, the other keys sorted, and null for NaN and infinity, which JSON lacks."""
        row = {"step": step} | {key: values[key] for key in sorted(values) if key != "step"}
        row |= {key: None for key, value in row.items() if isinstance(value, float) and not math.isfinite(value)}
        return json.dumps(row, allow_nan=False) + "\n"
