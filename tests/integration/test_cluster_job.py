"""A job submitted through the Ray Jobs API to two Ray nodes on this machine's loopback."""

import os
import re
import shutil
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.commands import ROOT, Command, run
from tests.task import REWARD, STATEFUL, task_settings
from verl_ext.checkpoint.run_folder import locked
from verl_ext.cluster.session import private_environment
from verl_ext.errors import UserError

RAY = "ray.scripts.scripts"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, port, dashboard = tmp_path_factory.mktemp("cluster"), free_port(), free_port()
    with private_environment() as home, ExitStack() as stack:
        env = {"HOME": home, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        head = [
            "--head",
            f"--port={port}",
            f"--dashboard-port={dashboard}",
            "--dashboard-host=127.0.0.1",
            f"--temp-dir={home}",
        ]
        nodes = []
        for index, role in enumerate((head, [f"--address=127.0.0.1:{port}"])):
            common = [
                "--block",
                "--num-cpus=2",
                "--node-ip-address=127.0.0.1",
                f"--dashboard-agent-listen-port={free_port()}",
            ]
            common += ["--min-worker-port=0", "--max-worker-port=0", "--object-store-memory=200000000"]
            nodes.append(
                node := stack.enter_context(
                    Command(["start", *role, *common], folder / f"{index}.log", RAY, env | {"PYTHONUNBUFFERED": "1"})
                )
            )
            node.until(lambda node=node: "Ray runtime started" in node.output)
        yield nodes, f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
        for node in nodes:
            node.survey()
            assert node.listeners <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_a_job_trains_with_rollout_and_learner_on_different_nodes(lab, cluster, tmp_path):
    work = tmp_path / "work"
    for name in ("verl_ext", "recipes", "config"):
        shutil.copytree(ROOT / name, work / name)
    shutil.copy(REWARD, work)
    settings = task_settings(
        work, lab.model, tmp_path / "run", *STATEFUL, "rollout.nnodes=1", "trainer.max_staleness=1"
    )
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
    prompts = [
        (folder / "rollouts/1.jsonl").read_text()
        for folder in (tmp_path / "run", lab.run(*STATEFUL, "trainer.total_training_steps=1"))
    ]
    assert prompts[0] == prompts[1]


def test_a_request_that_the_cluster_cannot_meet_ends_with_needed_against_available(lab, cluster, tmp_path):
    settings = task_settings(tmp_path, lab.model, tmp_path / "run", "trainer.nnodes=3", "trainer.resource_timeout_s=1")
    output = run(settings, tmp_path / "log", status=2, env={"RAY_ADDRESS": cluster[1]})
    assert re.search(r"Needed: 3 node.*Available: 2 node", output)


def test_a_run_folder_in_the_jobs_working_directory_is_refused(tmp_path):
    with (
        pytest.raises(UserError, match="temporary working directory"),
        locked(tmp_path / "runtime_resources/working_dir_files/run"),
    ):
        pass
