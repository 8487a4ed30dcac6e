import io
import logging
import math
import sys
import time

import numpy as np
import pytest

from tests.runs import ACCURACY, dump_lines, healthy_metrics, plan_for, read_lines, write_lines
from verl_ext.tracking.tracker import Tracker


@pytest.fixture
def tracker(tmp_path, caplog):
    caplog.set_level(logging.INFO, "verl_ext")
    tracker = Tracker(plan_for(tmp_path).tracking, 10)
    yield tracker
    tracker.close()


def test_lines_are_strict_json_with_the_step_first(tracker, tmp_path):
    tracker.start(None)
    tracker.log(1, {"b": math.nan, "a": np.float32(0.5), "z": -math.inf, "count": np.int64(3)})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1, "a": 0.5, "b": null, "count": 3, "z": null}\n'


def test_a_late_validation_joins_its_step_even_after_a_resume(tracker, tmp_path):
    tracker.start(None)
    tracker.log(1, {"a": 1})
    tracker.log(2, {"a": 2}, {"weights": "ff"})
    tracker.log(2, {"b": 3})
    tracker.start(2)
    tracker.log(2, {ACCURACY: 0.5})
    assert read_lines(tmp_path / "metrics.jsonl") == [{"step": 1, "a": 1}, {"step": 2, "a": 2, "b": 3, ACCURACY: 0.5}]
    assert read_lines(tmp_path / "digests.jsonl") == [{"step": 2, "weights": "ff"}]
    with pytest.raises(ValueError, match="after step 2"):
        tracker.log(1, {"a": 1})


@pytest.mark.parametrize(("resumed", "left"), [(None, []), (0, [0]), (2, [0, 1, 2]), (3, [0, 1, 2, 3])])
def test_start_drops_later_steps_and_a_torn_line(tracker, tmp_path, resumed, left):
    tracker.start(None)
    for step in range(4):
        tracker.log(step, {"a": step}, {"tokens": "00"})
        for folder in ("rollouts", "validation"):
            write_lines(tmp_path / folder / f"{step}.jsonl", dump_lines(range(1), 1, 0.5))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "a"')
    tracker.start(resumed)
    tracker.log(7, {"a": 7}, {"tokens": "00"})
    for name in ("metrics.jsonl", "digests.jsonl"):
        assert [row["step"] for row in read_lines(tmp_path / name)] == [*left, 7]
    for folder in ("rollouts", "validation"):
        assert sorted(int(path.stem) for path in (tmp_path / folder).iterdir()) == left


def test_a_warning_is_given_once_in_the_life_of_a_run(tracker, tmp_path, caplog):
    tracker.warn("overlap", "Seen \x1b[2J before.")
    assert not list(tmp_path.iterdir())
    tracker.start(None)
    tracker.warn("overlap", "Again.")
    tracker.close()
    for step, shown in ((0, True), (None, False)):
        later = Tracker(plan_for(tmp_path).tracking, 10)
        later.start(step)
        if shown:
            later.warn("overlap", "After a resume.")
        later.close()
        assert ("J before." in (tmp_path / "report.html").read_text()) == shown
    assert caplog.messages == ["Seen \\x1b[2J before."]


def test_the_report_appears_while_the_run_goes_on(tracker, tmp_path):
    tracker.start(None)
    tracker.log(1, healthy_metrics(1))
    deadline = time.monotonic() + 60
    while not (tmp_path / "report.html").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert '"lastStep":1,' in (tmp_path / "report.html").read_text()
    tracker.log(2, healthy_metrics(2))
    tracker.close()
    assert '"lastStep":2,' in (tmp_path / "report.html").read_text()


def test_a_failing_report_does_not_stop_the_run(tracker, tmp_path, caplog):
    (tmp_path / "report.html").mkdir()
    tracker.start(None)
    tracker.log(1, {"a": 1})
    tracker.close()
    assert sum("report.html could not be updated" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(("total", "position", "eta"), [(10, "step  1/10", True), (None, "step 1", False)])
def test_plain_lines(tmp_path, caplog, capsys, total, position, eta):
    caplog.set_level(logging.INFO, "verl_ext")
    tracker = Tracker(plan_for(tmp_path).tracking, total)
    tracker.start(None)
    tracker.status("sampling")
    metrics = {"sampling/score_mean": 0.25, "sampling/groups_kept": 8, "sampling/prompts_examined": 20}
    tracker.log(1, metrics | {"val-core/a\rb/acc/mean@1": 0.5})
    tracker.close()
    step, validation = caplog.messages
    assert step.startswith(f"{position}  reward 0.250  kept 8/20")
    assert ("ETA" in step) == eta
    assert validation == f"{position}  validation  a\\rb/acc/mean@1 0.500"
    assert "\x1b" not in capsys.readouterr().err


def test_without_the_console_logger_steps_are_not_shown(tmp_path, caplog):
    caplog.set_level(logging.INFO, "verl_ext")
    tracker = Tracker(plan_for(tmp_path, {"trainer.logger": []}).tracking, 10)
    tracker.start(None)
    tracker.log(1, healthy_metrics(1))
    tracker.close()
    assert caplog.messages == []


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_on_a_terminal_records_are_printed_above_the_bar(tracker, monkeypatch):
    terminal = Terminal()
    handler = logging.StreamHandler(terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(logging.getLogger("verl_ext"), "handlers", [handler])
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    tracker.start(None)
    tracker.status("[/oops] \x07")
    tracker.log(1, {"sampling/score_mean": 0.25})
    logging.getLogger("verl_ext.run.trainer").info("[bold]saved")
    tracker.close()
    shown = terminal.getvalue()
    assert "reward 0.250  ETA" in shown
    assert "[/oops] \\x07" in shown
    assert "\r\x1b[2K[bold]saved\n" in shown  # the bar is erased first
    assert handler.stream is sys.stderr is terminal
