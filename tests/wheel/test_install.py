"""The install that the manual gives: no constraints, so the newest release of each dependency that pip allows."""

import shutil
import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.commands import ROOT, run, steps_done

pytestmark = pytest.mark.timeout(2400)  # torch's usual build comes with several GB of CUDA libraries


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    python, pip = folder / "venv/bin/python", ["-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([python, *pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    [wheel] = folder.glob("*.whl")
    subprocess.run([python, *pip, "install", "--no-compile", f"{wheel}[test]"], check=True)
    yield python
    shutil.rmtree(folder)


def test_it_trains_a_published_model_from_a_folder_outside_the_checkout(python, tmp_path):
    for auto in (AutoModelForCausalLM, AutoTokenizer):
        auto.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(tmp_path / "model")
    shutil.copytree(ROOT / "recipes/dapo/own_data", tmp_path / "task")
    settings = [
        *("experiment=quickstart", "actor_rollout_ref.model.path=model", "data.train_files=task/questions.csv"),
        *("data.val_files=[]", "data.val_split=0.1", "reward.custom_reward_function.path=task/reward.py"),
        *("data.train_batch_size=2", "trainer.total_training_steps=1", "algorithm.filter_groups.enable=false"),
    ]
    output = run(settings, tmp_path / "log", python=python, cwd=tmp_path)
    folder = tmp_path / "checkpoints/verl-ext/quickstart"
    assert steps_done(folder) == 1 and (folder / "report.html").exists()
    assert "Bit for bit" in output and "pid=" not in output and "Warning" not in output


def test_the_engine_is_exact_with_those_releases(python):
    subprocess.run([python, "-m", "pytest", "-q", "tests/integration/test_torch_engine.py"], cwd=ROOT, check=True)
