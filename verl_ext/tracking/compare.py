"""Finding the first step and stage at which two runs differ."""

from pathlib import Path

from verl_ext.checkpoint.names import DIGESTS, METRICS
from verl_ext.core.errors import UserError
from verl_ext.core.text import printable
from verl_ext.tracking.history import Row, read_steps, require_run

STAGES = ("prompts", "tokens", "rewards", "weights")
"""The digests of a step, in the order of cause and effect, so the first that differs is the place to look."""

_TIMING_DEPENDENT_PREFIXES = ("timing_s/", "perf/", "queue/")
_TIMING_DEPENDENT_NAMES = {
    "sampling/tokens_generated",
    "sampling/tokens_wasted",
    "sampling/draws_redone",
    "reward/timeouts",
}


def is_reproducible_metric(name: str) -> bool:
    """Return False for a metric that depends on the clock, or on how far the workers ran ahead."""
    return not name.startswith(_TIMING_DEPENDENT_PREFIXES) and name not in _TIMING_DEPENDENT_NAMES


def compare_runs(a: Path, b: Path) -> str | None:
    """Return None if two run folders record the same run, else a sentence that names the first difference."""
    metrics_a, digests_a = _load(a)
    metrics_b, digests_b = _load(b)
    shared = sorted(metrics_a.keys() & metrics_b.keys())
    for step in shared:
        difference = _digest_difference(digests_a.get(step, {}), digests_b.get(step, {}))
        difference = difference or _metric_difference(metrics_a[step], metrics_b[step])
        if difference:
            return f"The runs first differ at step {step}, in the {difference}."
    # Step 0 holds only a validation, which either run may have skipped.
    if not shared or metrics_a.keys() - {0} != metrics_b.keys() - {0}:
        agreed = "agree on the steps that both have" if shared else "have no step in common"
        lengths = f"{_describe_length(a, metrics_a)}, {_describe_length(b, metrics_b)}"
        return f"The runs {agreed}, but differ in length: {lengths}."
    return None


def _load(run_dir: Path) -> tuple[dict[int, Row], dict[int, Row]]:
    """Return a run's metrics and its digests, each by step."""
    require_run(run_dir)
    metrics, digests = ({row["step"]: row for row in read_steps(run_dir / name)} for name in (METRICS, DIGESTS))
    if not metrics:
        raise UserError(f"{run_dir} has no finished step to compare.")
    return metrics, digests


def _digest_difference(a: Row, b: Row) -> str | None:
    for stage in STAGES:
        if a.get(stage) != b.get(stage):
            return stage if stage in a and stage in b else f"{stage}, of which only one run has a record"
    return None


def _metric_difference(a: Row, b: Row) -> str | None:
    """Describe the first metric that differs in one step. Training metrics come first, being the likelier cause."""
    for name in sorted(a.keys() | b.keys(), key=lambda name: (name.startswith("val-"), name)):
        validation = name.startswith("val-")
        if not is_reproducible_metric(name):
            continue
        is_in_both = name in a and name in b
        if not is_in_both and (validation or a["step"] == 0):  # the runs may validate at different steps
            continue
        first, second = a.get(name, "absent"), b.get(name, "absent")
        if first != second:
            return printable(f"{'validation' if validation else 'metrics'}: {name} is {first} against {second}")
    return None


def _describe_length(run_dir: Path, metrics: dict[int, Row]) -> str:
    steps = metrics.keys() - {0}
    noun = "step" if len(steps) == 1 else "steps"
    return f"{run_dir} has {len(steps)} {noun} and ends at step {max(metrics)}"
