"""What the report shows of a run folder, cut down to a size that a browser opens at once."""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TypeVar

from verl_ext.checkpoint import names
from verl_ext.tracking import history
from verl_ext.tracking.history import Line, is_finite

T = TypeVar("T")

MAX_POINTS = 10_000
MAX_DUMPS = {"rollouts": 24, "validation": 6}
MAX_GROUPS = 64
MAX_ANSWERS = 16
MAX_CHARACTERS = 4000
TEXT_BUDGET = 3_000_000
"""Characters of each kind of dump, over all runs."""

CHARTED = (
    "sampling/score_mean",
    "sampling/truncated_share",
    "sampling/prompts_",
    "sampling/groups_",
    "critic/score/mean",
    "response_length/m",
    "actor/entropy",
    "actor/pg_clipfrac",
    "actor/grad_norm",
    "actor/ppo_kl",
    "actor/kl_loss",
    "actor/reward_kl_penalty",
    "actor/lr",
    "rollout/log_prob_gap_",
    "reward/",
    "timing_s/",
    "val-core/",
)
"""Prefixes of the metrics that the page draws."""


def describe_runs(run_dirs: list[Path]) -> list[Line]:
    paths = list(dict.fromkeys(run_dir.resolve() for run_dir in run_dirs))
    depth = 1  # the shortest ends of the paths that tell the runs apart
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [{"name": str(Path(*path.parts[-depth:])), **_describe(path, TEXT_BUDGET // len(paths))} for path in paths]


def _describe(run_dir: Path, budget: int) -> Line:
    curves: dict[str, list[tuple[int, float | None]]] = defaultdict(list)
    last_step = 0
    for row in history.read_steps(run_dir / names.METRICS):
        last_step = row["step"]
        for name, value in row.items():
            if name.startswith(CHARTED):
                curves[name].append((last_step, _rounded(value)))
    longest = max(map(len, curves.values()), default=0)
    return {
        "lastStep": last_step,
        "seconds": sum(
            value or 0
            for part in ("step", "testing", "save_checkpoint")
            for _, value in curves.get(f"timing_s/{part}", [])
        ),
        "curves": {name: _curve(points) for name, points in curves.items()},
        "curvesNote": f"Curves show {MAX_POINTS:,} evenly spaced steps of {longest:,}." if longest > MAX_POINTS else "",
        "warnings": list(history.read_rows(run_dir / names.WARNINGS)),
        **{kind: _dumps(run_dir / kind, budget) for kind in names.DUMP_FOLDERS},
    }


def _curve(points: list[tuple[int, float | None]]) -> Line:
    """Consecutive steps are not spelled out, which halves the size."""
    steps, values = zip(*_spread(points, MAX_POINTS), strict=True)
    dense = steps[-1] - steps[0] == len(steps) - 1
    return {"first": steps[0], "steps": None if dense else steps, "values": values}


def _dumps(folder: Path, budget: int) -> Line:
    paths = history.dump_files(folder)
    steps = _spread(list(paths), MAX_DUMPS[folder.name])
    groups: list[Line] = []
    cut = False
    for step in steps:
        # The first draws of each file: the same validation prompts early and late, and little to read.
        room = budget // len(steps)
        draws = groupby(history.read_rows(paths[step]), key=lambda line: line.get("draw"))
        for _, lines in islice(draws, MAX_GROUPS):
            groups.append(_group(step, list(lines)))
            room -= len(groups[-1]["prompt"]) + sum(len(answer["text"]) + 80 for answer in groups[-1]["answers"])
            if room <= 0:
                break
        cut |= next(draws, None) is not None
    shown = [f"{len(steps)} evenly spaced steps of {len(paths):,}"] if len(steps) < len(paths) else []
    shown += ["the first prompts of each step"] if cut else []
    note = f"A sample: {', and '.join(shown)}. The rest is in {folder.name}/." if shown else ""
    return {"groups": groups, "note": note}


def _group(step: int, lines: list[Line]) -> Line:
    first, scores = lines[0], [line["score"] for line in lines if is_finite(line.get("score"))]
    return {
        "step": step,
        "draw": _text(first.get("draw")),
        "source": _text(first.get("data_source")),
        "prompt": _text(first.get("prompt")),
        "truth": _text(first.get("ground_truth")),
        "kept": any(line.get("kept") for line in lines),
        "size": len(lines),
        "score": _rounded(sum(scores) / len(scores)) if scores else None,
        "answers": [
            {
                "text": _text(line.get("response")),
                "score": _rounded(line.get("score")),
                "advantage": _rounded(line.get("advantage")),
                "truncated": line.get("finish_reason") == "length",
                "extras": {name: _text(_extra(value), 80) for name, value in (line.get("extras") or {}).items()},
            }
            for line in lines[:MAX_ANSWERS]
        ],
    }


def _extra(value: Any) -> Any:
    return _rounded(value) if isinstance(value, float) else value


def _text(value: Any, limit: int = MAX_CHARACTERS) -> str:
    """Long text loses its middle, since an answer's result stands at its end."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit:,} characters left out …] {text[-limit // 2 :]}"


def _rounded(value: Any) -> float | None:
    if not is_finite(value):
        return None
    return float(f"{value:.4g}") if value % 1 or abs(value) > 1e9 else int(value)


def _spread(items: Sequence[T], limit: int) -> Sequence[T]:
    """At most `limit` evenly spaced items, the first and the last among them."""
    if len(items) <= limit:
        return items
    return [items[index * (len(items) - 1) // (limit - 1)] for index in range(limit)]
