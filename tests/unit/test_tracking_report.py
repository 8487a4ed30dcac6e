import pytest

from tests.runs import ACCURACY, dump_lines, make_run, write_lines
from verl_ext.core.errors import UserError
from verl_ext.tracking.report import write_report
from verl_ext.tracking.report_data import MAX_POINTS, describe_runs


def test_bad_paths_are_refused(tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        write_report([tmp_path], tmp_path / "out.html")
    with pytest.raises(UserError, match="Cannot write the report"):
        write_report([make_run(tmp_path / "run", 1)], tmp_path / "run")


def test_a_short_run_is_shown_whole(tmp_path):
    (run,) = describe_runs([make_run(tmp_path)])
    assert len(run["curves"]["actor/entropy"]["values"]) == 10
    assert len(run["rollouts"]["groups"]) == 60
    assert run["curvesNote"] == run["rollouts"]["note"] == run["validation"]["note"] == ""


def test_a_long_run_is_sampled_and_says_so(tmp_path):
    rows = [{"step": step, "actor/entropy": step} for step in range(1, 12_001)]
    rows[4][ACCURACY] = 0.5
    write_lines(tmp_path / "metrics.jsonl", rows)
    for step in range(1, 31):
        write_lines(tmp_path / "rollouts" / f"{step}.jsonl", dump_lines(range(70 if step == 30 else 1), 1, 0.5))
    (run,) = describe_runs([tmp_path])
    entropy = run["curves"]["actor/entropy"]["values"]
    assert (len(entropy), entropy[0], entropy[-1]) == (MAX_POINTS, 1, 12_000)
    assert run["curves"][ACCURACY] == {"first": 5, "steps": None, "values": (0.5,)}
    assert "10,000 evenly spaced steps of 12,000" in run["curvesNote"]
    assert "24 evenly spaced steps of 30, and the first prompts" in run["rollouts"]["note"]
    assert {1, 30} <= {group["step"] for group in run["rollouts"]["groups"]}


def test_a_long_answer_keeps_both_ends(tmp_path):
    make_run(tmp_path, 1)
    write_lines(tmp_path / "rollouts/1.jsonl", [{"draw": 0, "response": "start" + "x" * 9000 + "end"}])
    text = describe_runs([tmp_path])[0]["rollouts"]["groups"][0]["answers"][0]["text"]
    assert text.startswith("start") and text.endswith("end") and "5,008 characters left out" in text


def test_runs_with_one_folder_name_are_told_apart(tmp_path):
    a, b = (make_run(tmp_path / project / "dapo", 1) for project in "ab")
    assert [run["name"] for run in describe_runs([a, b, a])] == ["a/dapo", "b/dapo"]
