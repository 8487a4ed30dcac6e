"""Training and scoring from Python, with data and functions as objects."""

import functools
import random
import subprocess
import sys
import threading

import pyarrow as pa
import pytest
import torch

import verl_ext
from tests.commands import ROOT, assert_identical
from tests.plans import spell
from verl_ext.checkpoint.names import checkpoints

ROWS = [{"question": f"what is {n} + 1?", "answer": n + 1, "tags": ["a", "b"]} for n in range(12)]


def digits(solution_str, **_):
    return sum(map(str.isdigit, solution_str)) / 8 + random.random() / 100


@pytest.fixture
def settings(model_folder, tmp_path):
    def of(name="run", runtime="local", *more):
        typed = [f"model.path={model_folder()}", "rollout.n=4", "actor.optim.lr=1e-3", "data.val_split=0.2", *more]
        nested = {"data": {"train_batch_size": 4, "max_prompt_length": 40, "max_response_length": 8}}
        trainer = {"runtime": runtime, "total_training_steps": 2, "default_local_dir": tmp_path / name}
        return "reward.num_workers=0", *spell(typed), nested | {"trainer": trainer}

    return of


def test_every_kind_of_table_gives_the_same_run_and_leaves_the_process_as_it_was(settings):
    import datasets
    import pandas

    before = random.getstate(), torch.get_rng_state().tolist(), torch.are_deterministic_algorithms_enabled()
    first = verl_ext.train(*settings(), data=ROWS, reward=digits)
    assert [line["step"] for line in first.history] == [0, 1, 2] and first.metrics == first.history[-1]
    shuffled = datasets.Dataset.from_list(ROWS[::-1]).select(range(11, -1, -1))
    for number, rows in enumerate([shuffled, pa.Table.from_pylist(ROWS), pandas.DataFrame(ROWS, index=range(5, 17))]):
        assert_identical(first.run_dir, verl_ext.train(*settings(str(number)), data=rows, reward=digits).run_dir)
    assert before == (random.getstate(), torch.get_rng_state().tolist(), torch.are_deterministic_algorithms_enabled())


def test_closures_and_lambdas_reach_rays_workers_and_give_the_local_bytes(settings, ray_cluster):
    def scaled(factor):
        return lambda solution_str: factor * digits(solution_str)

    estimator = {"algorithm.adv_estimator": lambda rewards: rewards - rewards.median() + torch.rand(4) / 9}
    objects = {"data": ROWS, "val_data": ROWS[:2], "reward": {"a": scaled(2), "b": functools.partial(digits, x=1)}}
    common = "algorithm.filter_groups.metric=seq_reward", "reward.functions.b.weight=0.5"
    local = verl_ext.train(*settings("local", "local", *common), estimator, **objects)
    on_ray = verl_ext.train(*settings("ray", "ray", *common, "reward.num_workers=1"), estimator, **objects)
    assert_identical(local.run_dir, on_ray.run_dir)
    assert local.metrics["reward/score/mean"] == pytest.approx(
        local.metrics["reward/a/score/mean"] + local.metrics["reward/b/score/mean"] / 2
    )


def test_on_step_ends_a_run_which_then_resumes_unless_its_function_changed(settings):
    def scaled(factor):
        return lambda solution_str: factor * digits(solution_str)

    seen, long = [], {"trainer.total_training_steps": 4}
    stopped = verl_ext.train(
        *settings(), long, data=ROWS, reward=scaled(2), on_step=lambda line: seen.append(line) or line["step"] == 2
    )
    assert (stopped.steps, len(seen)) == (2, 2) and "actor/lr" in seen[0] and stopped.model_dir.exists()
    with pytest.raises(verl_ext.UserError, match=r"reward\.code"):
        verl_ext.train(*settings(), long, data=ROWS, reward=scaled(3))
    with pytest.raises(ZeroDivisionError):
        verl_ext.train(*settings(), long, data=ROWS, reward=scaled(2), on_step=lambda line: 1 / 0)
    assert list(checkpoints(stopped.run_dir)) == [3, 2]
    resumed = verl_ext.train(*settings(), long, data=ROWS, reward=scaled(2))
    assert_identical(
        resumed.run_dir,
        verl_ext.train(*settings("whole"), long, "trainer.test_freq=2", data=ROWS, reward=scaled(2)).run_dir,
    )

    scores = verl_ext.evaluate(resumed.model_dir, data=ROWS, reward=lambda solution_str: len(solution_str) > 7, k=4)
    assert (scores["default"]["prompts"], scores["default"]["k"]) == (12, 4)
    assert scores["default"]["pass_at_k"]["mean"] > scores["default"]["avg_at_k"]["mean"] > 0
    with pytest.raises(verl_ext.UserError, match="handed over from Python"):
        verl_ext.evaluate(resumed.model_dir)


@pytest.mark.parametrize(
    ("overrides", "objects", "message"),
    [
        ([["a=1"]], {}, "Unpack it"),
        ([{"trainer.sed": 1}], {}, "Did you mean trainer.seed"),
        ([{"trainer.seed": object()}], {}, "trainer.seed is of the type object"),
        ([], {"data": {"train": ROWS}}, r"Choose a part, as in data\['train'\]"),
        ([], {"data": [ROWS[0], 3]}, "data, row 2: a row must be"),
        ([], {"data": []}, "no rows"),
        ([], {"reward": "reward.py"}, "must be a function"),
        ([], {"on_step": 3}, "on_step is of the type int"),
        (["reward.num_workers=1"], {"reward": functools.partial(digits, lock=threading.Lock())}, "cannot be sent"),
        (["trainer.num_learners=2"], {}, "one learner and one engine"),
    ],
)
def test_wrong_types_are_user_errors(settings, overrides, objects, message):
    with pytest.raises(verl_ext.UserError, match=message):
        verl_ext.train(*settings(), *overrides, **{"data": ROWS, "reward": digits} | objects)


DEBUGGED = """
import sys, verl_ext

def reward(solution_str):
    if not solution_str.startswith("Answer") and not seen:
        seen.append(solution_str)
        breakpoint()
    return len(solution_str)

seen, rows = [], [{"question": "what?", "answer": 1}] * 4
verl_ext.train(*sys.argv[1:], data=rows, reward=reward)
assert not {"ray", "transfer_queue"} & sys.modules.keys()
"""


def test_the_local_runtime_imports_no_ray_and_a_breakpoint_in_a_reward_gives_a_prompt(model_folder, tmp_path):
    sizes = "data.train_batch_size=2", "data.max_prompt_length=40", "data.max_response_length=8", "data.val_split=0"
    local = "trainer.runtime=local", "reward.num_workers=0", "trainer.total_training_steps=1"
    command = [sys.executable, "-c", DEBUGGED, f"actor_rollout_ref.model.path={model_folder()}", *sizes, *local]
    typed = "print('typed', 6 * 7, seen == [solution_str])\ncontinue\n"
    done = subprocess.run(command, input=typed, text=True, capture_output=True, cwd=tmp_path)
    assert done.returncode == 0 and "(Pdb) typed 42 True" in done.stdout, done.stderr


def test_the_notebook_runs_in_a_real_kernel_under_both_runtimes(model_folder, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    (tmp_path / "HuggingFaceTB").mkdir()
    (tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct").symlink_to(model_folder())
    notebook = nbformat.read(ROOT / "recipes/notebook/sums.ipynb", 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(bool(line.strip()) for cell in code for line in cell.source.splitlines()) < 20
    # A random model never passes the filter.
    code[1].source = code[1].source.replace("settings,", 'settings, "algorithm.filter_groups.enable=false",')
    again = code[1].source.replace('"local"', '"ray"').replace('"notebook"', '"again"')
    notebook.cells.append(nbformat.v4.new_code_cell(again))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()
    assert "image/png" in code[2].outputs[0].data
    assert_identical(tmp_path / "checkpoints/verl-ext/notebook", tmp_path / "checkpoints/verl-ext/again")
