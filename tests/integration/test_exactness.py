"""A run is called exact only if it is, and healthy only if it learns."""

import json
import shutil

import pytest
import torch

import verl_ext
from tests.agents import agent_settings
from tests.commands import assert_identical, run
from tests.integration.test_resume import cut_back, from_step
from tests.task import STATEFUL, metrics_of
from tests.tiny import save_tiny
from verl_ext.checkpoint import manifest, names
from verl_ext.cli import runs
from verl_ext.core.errors import RunError, UserError
from verl_ext.engines.torch import invariant_layers

UNFILTERED = "algorithm.filter_groups.enable=false"


def inexact(run_dir):
    return [row["training/inexact"] for row in metrics_of(run_dir) if "training/inexact" in row]


def warnings_of(run_dir):
    return (run_dir / "warnings.jsonl").read_text()


def test_a_resume_with_another_thread_count_keeps_the_bits(lab, model_folder, monkeypatch):
    def train(threads, steps, run_dir, *more):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        wide = f"model.path={model_folder(hidden_size=256, intermediate_size=512)}", UNFILTERED
        return verl_ext.train(*lab.settings(run_dir, *wide, f"trainer.total_training_steps={steps}", *more)).run_dir

    unbroken, resumed = train(2, 2, lab.new_folder()), train(2, 1, lab.new_folder())
    freed = shutil.copytree(resumed, lab.new_folder())
    train(1, 2, resumed)
    train(1, 2, freed, "trainer.allow_changes=[threads]")
    torch.set_num_threads(1)
    weights = [
        (folder / "global_step_2/actor/model_rank_0.safetensors").read_bytes() for folder in (unbroken, resumed, freed)
    ]
    assert weights[0] == weights[1] != weights[2]
    assert (inexact(resumed), inexact(freed)) == ([0, 0], [0, 1]) and "threads ([2] -> [1])" in warnings_of(freed)


def as_if_written_with(checkpoint, **conditions):
    saved, files = manifest.verify(checkpoint), json.loads((checkpoint / names.MANIFEST).read_text())["files"]
    assert conditions.keys() <= saved.identity.conditions.keys()
    saved.identity.conditions.update(conditions)
    manifest.commit(checkpoint.rename(checkpoint.with_name("again")), saved.progress, saved.identity, [], files)


@pytest.mark.parametrize(
    ("earlier", "now", "named"),
    [
        ({"torch": "2.12.0"}, (), "torch (2.12.0 -> "),
        ({"processor": "another"}, (), "processor (another -> "),
        ({}, ("actor.ppo_max_token_len_per_gpu=60",), "ppo_max_token_len_per_gpu (552 -> 60)"),
    ],
)
def test_what_rounds_differently_shows_in_the_plan_and_the_metric(lab, unbroken, capsys, earlier, now, named):
    as_if_written_with(cut_back(unbroken, run_dir := lab.new_folder(), 5) / "global_step_5", **earlier)
    verl_ext.train(*lab.settings(run_dir, *STATEFUL, *now, "trainer.dry_run=true"))
    assert f"not bit for bit: the resume at step 5 changed {named}" in capsys.readouterr().out
    assert inexact(lab.run(*STATEFUL, *now, run_dir=run_dir)) == [0] * 5 + [1] and named in warnings_of(run_dir)


def test_another_rank_count_is_inexact(pair, unbroken):
    run_dir = pair.run(*STATEFUL, *from_step(unbroken, 5))
    assert inexact(run_dir)[-2:] == [0, 1] and "learner ranks (1 -> 2)" in warnings_of(run_dir)


def test_a_failed_probe_and_a_run_that_is_only_seeded_are_inexact(lab, monkeypatch):
    assert inexact(lab.run("trainer.deterministic=false", "trainer.seed=0")) == [1, 1]
    forward = invariant_layers.InvariantLinear.of_rows
    monkeypatch.setattr("verl_ext.engines.torch.lean_decoder.supports", lambda model: False)
    monkeypatch.setattr(
        invariant_layers.InvariantLinear, "of_rows", lambda layer, rows: forward(layer, rows) * (1 + 3e-7 * len(rows))
    )
    assert inexact(run_dir := lab.run()) == [1, 1] and "not batch-invariant" in warnings_of(run_dir)


SIGN = "def sign():\n    return 1\n"
READERS = {
    "a JSON file": ("SIGN = json.load(open(FOLDER + '/sign.json'))\nsign = lambda: SIGN", "sign.json", "1"),
    "at the first call": ("sign = functools.cache(lambda: int(open(FOLDER + '/sign.txt').read()))", "sign.txt", "1"),
    "another folder": ("sys.path.insert(0, FOLDER)\nfrom far_away import sign", "far_away.py", SIGN),
    "importlib": (
        "spec = importlib.util.spec_from_file_location('rule', FOLDER + '/rule.py')\n"
        "spec.loader.exec_module(rule := importlib.util.module_from_spec(spec))\nsign = rule.sign",
        "rule.py",
        SIGN,
    ),
}


def write_code(tmp_path, reader, function):
    code, name, text = READERS[reader]
    (folder := tmp_path / "elsewhere").mkdir()
    (folder / name).write_text(text)
    head = f"import functools, importlib.util, json, sys\nFOLDER = {str(folder)!r}\nLOG = open(FOLDER + '/log', 'a+')\n"
    (tmp_path / "code.py").write_text(f"{head}{code}\n{function}\n")
    return tmp_path / "code.py", folder / name


@pytest.mark.parametrize("reader", READERS)
def test_a_resume_notices_what_the_reward_reads(lab, tmp_path, reader):
    scoring = "def compute_score(solution_str):\n    print(1, file=LOG)\n    return sign() * len(set(solution_str))"
    code, read = write_code(tmp_path, reader, scoring)
    settings = f"reward.custom_reward_function.path={code}", UNFILTERED, "reward.num_workers=1"
    run_dir = lab.run(*settings, "trainer.total_training_steps=1")
    read.write_text(read.read_text() + ("# a comment\n" if read.suffix == ".py" else ""))
    lab.run(*settings, run_dir=run_dir)
    read.write_text(read.read_text().replace("1", "-1"))
    with pytest.raises(UserError, match=rf"reward\.files: the code reads other contents in {read.name}\n"):
        lab.run(*settings, run_dir=run_dir)
    lab.run(*settings, "trainer.allow_changes=[reward.files]", "trainer.total_training_steps=3", run_dir=run_dir)
    assert metrics_of(run_dir)[2]["sampling/score_mean"] > 0 > metrics_of(run_dir)[3]["sampling/score_mean"]


@pytest.mark.parametrize(
    ("role", "function", "setting"),
    [
        ("agent", "async def f(task, chat):\n    await chat.generate()", "rollout.agent.function={}:f"),
        ("algorithm", "def f(rewards):\n    return sign() * rewards", "algorithm.adv_estimator={}:f"),
        ("data.transform", "def transform(row):\n    return row", "data.transform.path={}"),
    ],
)
def test_and_what_other_code_reads(lab, agent_model, tmp_path, role, function, setting):
    code, read = write_code(tmp_path, "a JSON file", function)
    settings = agent_settings(agent_model, setting.format(code), "trainer.total_training_steps=1")
    run_dir = lab.run(*settings)
    read.write_text("-1")
    with pytest.raises(UserError, match=rf"{role}\.files"):
        lab.run(*settings, run_dir=run_dir)


def test_a_hub_model_stays_at_its_revision_through_an_upload_and_a_resume(lab, tmp_path):
    repository, first, second = tmp_path / "cache/models--maker--model", "a" * 40, "b" * 40
    shutil.copytree(lab.model, repository / "snapshots" / first)
    save_tiny(repository / "snapshots" / second, seed=1)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(first)
    (uploading := tmp_path / "transform.py").write_text(  # which is loaded after the checks, and before the models
        f"open('{repository}/refs/main', 'w').write('{second}')\ndef transform(row):\n    return row\n"
    )
    common = f"data.transform.path={uploading}", "model.lora_rank=2", "algorithm.filter_groups.metric=spread"
    settings = lab.settings(run_dir := lab.new_folder(), *common, "model.path=maker/model", "trainer.test_freq=1")
    hub = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    assert f"name maker/model@{first}" in run([*settings, "trainer.total_training_steps=1"], tmp_path / "log", env=hub)
    run(settings, tmp_path / "log", env=hub)
    run(["export", "--merge", run_dir, tmp_path / "merged"], tmp_path / "log", module="verl_ext", env=hub)
    assert_identical(expected := lab.run(*common, "trainer.test_freq=1"), run_dir)
    runs.export(expected, tmp_path / "expected", merge=True)
    assert (tmp_path / "merged/model.safetensors").read_bytes() == (
        tmp_path / "expected/model.safetensors"
    ).read_bytes()


def test_a_run_in_which_every_answer_is_wrong_says_so(lab):
    (file := lab.folder / "never.py").write_text("def compute_score(**_):\n    return 0\n")
    run_dir = lab.run(f"reward.custom_reward_function.path={file}", UNFILTERED)
    assert [row["sampling/groups_all_wrong"] for row in metrics_of(run_dir)[1:]] == [4, 4]
    assert "nothing to learn from" in warnings_of(run_dir)


def test_updates_that_are_skipped_are_reported_and_end_the_run(lab, tmp_path):
    (file := tmp_path / "loss.py").write_text("def loss(inputs):\n    return inputs.log_probs * float('nan')\n")
    with pytest.raises(RunError, match="No gradient has been finite for 5 steps"):
        lab.run(f"actor.policy_loss.loss_mode={file}:loss", "trainer.total_training_steps=9", run_dir=tmp_path / "run")
    assert [row["actor/skipped_share"] for row in metrics_of(tmp_path / "run")[1:]] == [1] * 5
    assert "Step 1 skipped 100% of its updates" in warnings_of(tmp_path / "run")
