"""A job submitted through the Ray Jobs API to two Ray nodes on this machine's loopback."""

import re
import shutil

import pytest

from tests.commands import ROOT, run
from tests.integration.test_reward_model import judged_by, save_judge
from tests.task import REWARD, STATEFUL, metrics_of, task_settings
from tests.two_nodes import two_nodes
from verl_ext.checkpoint.run_folder import locked
from verl_ext.core.errors import UserError

RAY = "ray.scripts.scripts"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("cluster") / "log") as started:
        yield started


def test_a_job_trains_with_rollout_and_learner_on_different_nodes(model_folder, cluster, tmp_path):
    work = tmp_path / "work"
    for name in ("verl_ext", "recipes", "config"):
        shutil.copytree(ROOT / name, work / name)
    shutil.copy(REWARD, work)
    settings = task_settings(work, model_folder(), tmp_path / "run", *STATEFUL, "rollout.nnodes=1")
    settings = [setting.replace(f"{work}/", "").replace(str(REWARD), REWARD.name) for setting in settings]
    submit = ["job", "submit", "--working-dir", ".", "--runtime-env", "recipes/dapo/runtime_env.yaml", "--"]
    output = run(
        [*submit, "python", "-m", "recipes.dapo", *settings],
        tmp_path / "log",
        module=RAY,
        cwd=work,
        env={"RAY_ADDRESS": cluster[2]},
    )
    assert len(set(re.findall(r"run on node (\w+)", output))) == 2
    assert (tmp_path / "run/global_step_6/actor/huggingface").exists()
    assert max(row.get("rollout/log_prob_gap_max", 0) for row in metrics_of(tmp_path / "run")) < 1e-3


def test_a_reward_model_on_a_node_of_its_own_gives_the_scores_of_one_beside_the_engine(lab, cluster, tmp_path):
    save_judge(tmp_path / "judge")
    judged = judged_by(tmp_path / "judge")
    settings = task_settings(lab.folder, lab.model, tmp_path / "run", *judged, "reward_model.enable_resource_pool=true")
    output = run(settings, tmp_path / "log", env={"RAY_ADDRESS": cluster[1]})
    nodes = dict(re.findall(r"(\w+) run on node (\w+)", output))
    assert nodes["Learners"] == nodes["workers"] != nodes["models"]
    # Later steps differ by rounding, since this cluster's learner has more threads.
    assert (lab.run(*judged) / "rollouts/1.jsonl").read_bytes() == (tmp_path / "run/rollouts/1.jsonl").read_bytes()


def test_a_request_that_the_cluster_cannot_meet_ends_with_needed_against_available(model_folder, cluster, tmp_path):
    settings = task_settings(
        tmp_path, model_folder(), tmp_path / "run", "trainer.nnodes=3", "trainer.resource_timeout_s=1"
    )
    output = run(settings, tmp_path / "log", status=2, env={"RAY_ADDRESS": cluster[1]})
    assert re.search(r"Needed: 3 node.*Available: 2 node", output)


def test_a_run_folder_that_a_node_cannot_see_is_refused(model_folder, cluster, tmp_path):
    """To the node's processes this path means another folder, as a local disk's would."""
    settings = task_settings(tmp_path, model_folder(), "/proc/self/cwd/only_here")
    output = run(settings, tmp_path / "log", status=2, cwd=tmp_path, env={"RAY_ADDRESS": cluster[1]})
    assert "only_here cannot be seen from the node" in output


def test_a_run_folder_in_the_jobs_working_directory_is_refused(tmp_path):
    with (
        pytest.raises(UserError, match="temporary working directory"),
        locked(tmp_path / "runtime_resources/working_dir_files/run"),
    ):
        pass
