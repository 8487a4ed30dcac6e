"""Collecting the report's data from run folders, cut down to a size that a browser opens at once."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from verl_ext.checkpoint import names
from verl_ext.checkpoint.migrations.run_files import without_quoted_arguments
from verl_ext.core.redaction import redacted
from verl_ext.tracking import history
from verl_ext.tracking.history import Row, is_finite
from verl_ext.tracking.report_answers import describe_dumps
from verl_ext.tracking.report_settings import describe_settings
from verl_ext.tracking.report_values import evenly_spaced, short_number

MAX_POINTS = 10_000
TEXT_BUDGET = 3_000_000
"""The characters of answers that the report holds over all runs: this many for training, and again for validation.

Thumbnails may take as many again.
"""


def describe_runs(run_dirs: list[Path]) -> Row:
    """Return the JSON data that the page's scripts read."""
    paths = list(dict.fromkeys(run_dir.resolve() for run_dir in run_dirs))
    depth = 1  # name each run by the shortest suffix of its path that tells the runs apart
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    named = {str(Path(*path.parts[-depth:])): path for path in paths}
    return {
        "runs": [{"name": name, **_describe(path, TEXT_BUDGET // len(paths))} for name, path in named.items()],
        "settings": describe_settings(named),
    }


def _describe(run_dir: Path, budget: int) -> Row:
    curves: dict[str, dict[int, Any]] = defaultdict(dict)
    steps = []
    for row in history.read_steps(run_dir / names.METRICS):
        step = row.pop("step")
        steps.append(step)
        for name, value in row.items():
            curves[name][step] = value
    longest = max(map(len, curves.values()), default=0)
    timings = (curves.get(f"timing_s/{part}", {}) for part in ("step", "testing", "save_checkpoint"))
    return {
        "firstStep": min(steps, default=0),
        "lastStep": max(steps, default=0),
        "seconds": sum(value for timing in timings for value in timing.values() if is_finite(value)),
        "curves": {name: _curve(values) for name, values in curves.items()},
        "curvesNote": f"Curves show {MAX_POINTS:,} evenly spaced steps of {longest:,}." if longest > MAX_POINTS else "",
        "warnings": list(map(_warning, history.read_rows(run_dir / names.WARNINGS))),
        **{kind: describe_dumps(run_dir / kind, budget) for kind in names.DUMP_FOLDERS},
    }


def _warning(row: Row) -> Row:
    """Return a warning without secrets. Earlier releases quoted a reward's arguments, so those are cut out too."""
    message = without_quoted_arguments(redacted(str(row.get("message", ""))))
    return {"step": row.get("step"), "message": message}


def _curve(values: dict[int, Any]) -> Row:
    """Return a metric's points. If the steps are consecutive, only the first step is named, which halves the size."""
    steps = evenly_spaced(sorted(values), MAX_POINTS)
    dense = steps[-1] - steps[0] == len(steps) - 1
    return {"first": steps[0], "steps": None if dense else steps, "values": [short_number(values[at]) for at in steps]}
