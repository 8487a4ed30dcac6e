import pytest

from tests.runs import ACCURACY, write_lines
from verl_ext.core.errors import UserError
from verl_ext.tracking.compare import STAGES, compare_runs

METRICS = {"actor/entropy": 0.5, "actor/grad_norm": None, "timing_s/step": 1.0, ACCURACY: 0.25}


def run(folder, metrics=METRICS, digests=None, steps=(0, 1, 2, 3)):
    """A run whose metrics and digests are the given ones from step 2 on."""
    same = dict.fromkeys(STAGES, "00")
    write_lines(folder / "metrics.jsonl", [{"step": step, **(metrics if step >= 2 else METRICS)} for step in steps])
    changed = same | (digests or {})
    write_lines(folder / "digests.jsonl", [{"step": n, **(changed if n >= 2 else same)} for n in steps if n])
    return folder


def test_timing_waste_and_extra_validations_are_no_difference(tmp_path):
    timed = ["timing_s/step", "perf/throughput", "queue/live_keys", "sampling/tokens_wasted", "reward/timeouts"]
    metrics = {name: value for name, value in METRICS.items() if name != ACCURACY} | dict.fromkeys(timed, 9)
    assert compare_runs(run(tmp_path / "a"), run(tmp_path / "b", metrics, steps=(1, 2, 3))) is None


@pytest.mark.parametrize("first", range(4))
def test_the_first_step_and_stage_are_named(tmp_path, first):
    other = run(tmp_path / "b", METRICS | {"actor/entropy": 0.6}, dict.fromkeys(STAGES[first:], "ff"), steps=(0, 1, 2))
    assert compare_runs(run(tmp_path / "a"), other) == f"The runs first differ at step 2, in the {STAGES[first]}."


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"actor/entropy": 0.6, ACCURACY: 1}, "metrics: actor/entropy is 0.5 against 0.6"),
        ({"actor/kl_loss": 0}, "metrics: actor/kl_loss is absent against 0"),
        ({ACCURACY: 1}, f"validation: {ACCURACY} is 0.25 against 1"),
    ],
)
def test_metrics_come_after_the_digests(tmp_path, change, said):
    assert f"step 2, in the {said}." in compare_runs(run(tmp_path / "a"), run(tmp_path / "b", METRICS | change))


def test_lengths_and_missing_digests_are_differences(tmp_path):
    a, b = run(tmp_path / "a"), run(tmp_path / "b", steps=(0, 1))
    assert f"differ in length: {a} has 3 steps and ends at step 3, {b} has 1 step and" in compare_runs(a, b)
    (b / "digests.jsonl").unlink()
    assert "step 1, in the prompts, of which only one run has a record" in compare_runs(a, b)


def test_what_is_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        compare_runs(run(tmp_path / "a"), tmp_path / "absent")
    with pytest.raises(UserError, match="no finished step"):
        compare_runs(tmp_path / "a", run(tmp_path / "b", steps=()))
