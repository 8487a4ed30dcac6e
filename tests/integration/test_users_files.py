"""A run deletes or replaces only what a run wrote."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.task import metrics_of
from verl_ext.cli import runs
from verl_ext.cli.doctor import doctor
from verl_ext.core.errors import UserError


def put(path, text='{"question": "mine", "answer": "1"}\n'):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("choice", [(), ("trainer.overwrite=true", "trainer.resume_mode=disable")])
@pytest.mark.parametrize(
    "name",
    [
        *("validation/questions.jsonl", "rollouts/1.jsonl", "config.yaml", "metrics.jsonl", "run.json", "report.html"),
        *("episodes/agent.json", "global_step_10/actor/model_world_size_8_rank_0.pt"),
    ],
)
def test_a_first_run_refuses_a_folder_with_the_users_files_in_its_places(lab, tmp_path, name, choice):
    put(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="which no run wrote"):
        lab.run(*choice, run_dir=tmp_path)
    assert contents(tmp_path) == before


def test_other_files_outlast_a_resume_pruning_and_an_overwrite(lab, tmp_path):
    kept = [put(tmp_path / name) for name in ("notes.txt", ".partial-results/a", "episodes/pilot.txt")]
    lab.run("trainer.save_freq=1", run_dir=tmp_path)
    kept += [put(tmp_path / name) for name in ("validation/questions.jsonl", "rollouts/best/1.jsonl")]
    put(tmp_path / "global_step_1/scores.json")
    put(tmp_path / "global_step_2/actor/huggingface/model.gguf")
    lab.run("trainer.total_training_steps=3", "trainer.max_actor_ckpt_to_keep=2", run_dir=tmp_path)
    lab.run("trainer.total_training_steps=1", "trainer.resume_mode=disable", "trainer.overwrite=true", run_dir=tmp_path)
    rescued = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*.kept/**/*.*")}
    assert rescued == {"global_step_1.kept/scores.json", "global_step_2.kept/actor/huggingface/model.gguf"}
    assert all(path.exists() for path in kept) and not (tmp_path / "rollouts/2.jsonl").exists()
    put(tmp_path / "validation/2024.jsonl")
    with pytest.raises(UserError, match=r"2024\.jsonl, which no run wrote"):
        lab.run(run_dir=tmp_path)


def test_an_overwrite_spares_the_model_that_it_starts_from(lab):
    run_dir = lab.run()
    model = run_dir / "global_step_2/actor/huggingface"
    with pytest.raises(UserError, match="is an input of this run"):
        lab.run(f"model.path={model}", "trainer.resume_mode=disable", "trainer.overwrite=true", run_dir=run_dir)
    assert (model / "model.safetensors").exists()


def test_an_edited_export_is_put_aside(lab):
    edited = put((run_dir := lab.run()) / "global_step_2/actor/huggingface/generation_config.json", "{}")
    lab.run(run_dir=run_dir)
    assert edited.read_text() != "{}" == (edited.parent.with_suffix(".damaged") / edited.name).read_text()


def test_reports_replace_only_reports(lab, unbroken, tmp_path):
    for _ in range(2):
        runs.report([unbroken], tmp_path / "ours.html")
    with pytest.raises(UserError, match="no earlier report"):
        runs.report([unbroken], put(tmp_path / "report.html"))
    put(tmp_path / "doctor.md")
    with pytest.raises(UserError, match="no earlier report"):
        doctor(lab.settings(tmp_path), "dapo")


def test_the_file_logger_keeps_another_runs_file(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(earlier := put(tmp_path / "log.jsonl", "earlier")))
    lab.run("trainer.logger=file")
    assert (tmp_path / "log.jsonl.earlier").read_text() == "earlier" and '"step": 2' in earlier.read_text()


def test_the_best_step_may_be_validated_only_after_it_was_saved(lab, tmp_path):
    metric = "trainer.keep_best_metric=val-aux/default/reward/mean@1", "rollout.val_kwargs.temperature=1"
    ending = "trainer.total_training_steps=null", "trainer.total_epochs=2", "algorithm.filter_groups.metric=spread"
    often = "trainer.save_freq=1", "trainer.test_freq=2", "data.train_batch_size=5"
    for mode in ("max", "min"):
        run_dir = lab.run(*metric, *ending, *often, f"trainer.keep_best_mode={mode}")
        values = {
            row["step"]: row[name] for row in metrics_of(run_dir)[1:] if (name := metric[0].partition("=")[2]) in row
        }
        assert list(values) == [2, 3]
        best = (max if mode == "max" else min)(values, key=values.get)
        runs.export(run_dir, tmp_path / "best", merge=False, best=True)
        saved = load_file(run_dir / f"global_step_{best}/actor/model_rank_0.safetensors")
        assert all(
            torch.equal(saved[name], value) for name, value in load_file(tmp_path / "best/model.safetensors").items()
        )
        shutil.rmtree(tmp_path / "best")
