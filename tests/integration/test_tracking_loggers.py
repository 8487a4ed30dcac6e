"""The loggers' real clients, in their offline and file modes."""

import os
import shutil
import sys
import time

import pytest

from tests.runs import ACCURACY, plan_for, read_lines
from verl_ext.tracking.loggers import missing_loggers
from verl_ext.tracking.tracker import Tracker


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))


def crash_and_resume(run_dir, logger):
    """Steps 1 to 3, then steps 3 and 4 again from step 2, with other values."""
    secret = {"reward.custom_reward_function.reward_kwargs": {"token": "hush"}}
    for resumed, values in ((None, {1: 1.0, 2: 2.0, 3: -3.0}), (2, {3: 3.0, 4: 4.0})):
        tracker = Tracker(plan_for(run_dir, {"trainer.logger": [logger], **secret}).tracking, 4)
        tracker.start(resumed)
        for step, value in values.items():
            tracker.log(step, {ACCURACY: value, "actor/grad_norm": float("nan"), "val-aux/../a:b/x": 0})
        tracker.close()
    assert read_lines(run_dir / "warnings.jsonl") == []


def test_tensorboard(tmp_path):
    crash_and_resume(tmp_path, "tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    curve = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars(ACCURACY)
    assert [(point.step, point.value) for point in curve] == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_mlflow(tmp_path):
    crash_and_resume(tmp_path, "mlflow")
    from mlflow import MlflowClient

    client = MlflowClient((tmp_path / "mlruns").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("verl-ext").experiment_id])
    curve = sorted(
        client.get_metric_history(run.info.run_id, "val-core/addition/acc/mean_at_1"), key=lambda m: m.timestamp
    )
    assert {point.step: point.value for point in curve} == {1: 1, 2: 2, 3: 3, 4: 4}
    assert run.info.status == "FINISHED"
    assert run.data.params["data.train_batch_size"] == "8"
    assert "hush" not in str(run.data.params)
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


def wandb_records(path):
    """The records of an offline run: after a file header, blocks of 32 KiB with pieces that have headers of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record += data[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""


def test_wandb(tmp_path):
    try:
        crash_and_resume(tmp_path, "wandb")
    finally:
        sys.modules["wandb"].teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {path.stem for path in files} == {"run-" + (tmp_path / "wandb_run_id.txt").read_text()}
    records = [record for path in files for record in wandb_records(path)]
    rows = [{item.key or item.nested_key[0]: item.value_json for item in record.history.item} for record in records]
    assert {int(row["step"]): float(row[ACCURACY]) for row in rows if row} == {1: 1, 2: 2, 3: 3, 4: 4}
    assert any(record.metric.step_metric == "step" for record in records)
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"


def test_loggers_that_fail_at_the_start_or_later_do_not_stop_the_run(tmp_path):
    (tmp_path / "tensorboard").write_text("in the way")
    tracker = Tracker(plan_for(tmp_path, {"trainer.logger": ["tensorboard", "mlflow"]}).tracking, 3)
    tracker.start(None)
    shutil.rmtree(tmp_path / "mlruns")
    for step in (1, 2, 3):
        tracker.log(step, {"a": 1})
    tracker.close()
    assert len(read_lines(tmp_path / "metrics.jsonl")) == 3
    assert {row["message"].split()[1] for row in read_lines(tmp_path / "warnings.jsonl")} == {"tensorboard", "mlflow"}


@pytest.mark.parametrize("fault", ["at the start", "its folder is lost", "one step is refused"])
def test_a_logger_recovers_and_catches_up(tmp_path, fault):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = tmp_path / "tensorboard"
    if fault == "at the start":
        folder.write_text("in the way")
    tracker = Tracker(plan_for(tmp_path, {"trainer.logger": ["tensorboard"]}).tracking, 6)
    tracker.start(None)
    if fault != "one step is refused":
        folder.unlink() if folder.is_file() else shutil.rmtree(folder)
    for step in range(1, 7):
        tracker.log(step, {"\ud800" if fault == "one step is refused" and step == 2 else "a": step})
        time.sleep(0.1)
    tracker.close()
    found = [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("a")]
    assert found == [step for step in range(1, 7) if step != 2 or fault != "one step is refused"]


def test_a_missing_client_is_named_with_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    (message,) = missing_loggers(
        plan_for(tmp_path, {"trainer.logger": ["console", "tensorboard", "wandb"]}).tracking.logger
    )
    assert "pip install 'verl-ext[wandb]'" in message


def test_swanlab(tmp_path, monkeypatch):
    monkeypatch.setenv("SWANLAB_MODE", "offline")
    monkeypatch.setenv("SWANLAB_ROOT", str(tmp_path / "home"))
    crash_and_resume(tmp_path, "swanlab")
    stored = [path.read_bytes() for path in tmp_path.glob("swanlog/*/*.swanlab")]
    assert len(stored) == 2 and all(ACCURACY.encode() in content and b"hush" not in content for content in stored)
