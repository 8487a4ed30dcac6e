"""Whatever is lost, the steps that the learners hold are kept."""

import asyncio
from contextlib import closing
from functools import partial

import pytest

from tests.commands import assert_identical, steps_done
from tests.task import STATEFUL
from verl_ext.checkpoint.run_folder import locked
from verl_ext.config.loading import load_config
from verl_ext.run.assembly import Run
from verl_ext.run.stop import StopRequest
from verl_ext.run.supervisor import Supervisor
from verl_ext.runtime.ray.runtime import RayRuntime


def train_with_losses(lab, python, run_dir, losses, *settings):
    """`losses` has, for each start of the workers, the step after which one is killed, and which.

    Return the steps that the restarts went on from. Learners and engines take turns, as on shared GPUs.
    """
    run, restarts = Run(load_config(lab.settings(run_dir, *STATEFUL, "trainer.runtime=ray", *settings))[0], 0), []

    async def kill(workers, step, victim):
        while steps_done(run_dir) < step or not run._tracker._report:
            await asyncio.sleep(0.005)
        victim(workers).kill()

    async def train(workers, supervisor):
        killing = asyncio.create_task(kill(workers, *losses[len(restarts)])) if len(restarts) < len(losses) else None
        try:
            return await run.train(workers, supervisor)
        finally:
            assert not killing or killing.done()

    def restart(reason):
        run.prepare_restart(reason)
        restarts.append(run.start.progress.step if run.start else 0)

    async def supervise():
        supervisor = Supervisor(run.plan.trainer, StopRequest())
        await supervisor.supervise(
            partial(RayRuntime, run.plan.cluster, python), partial(train, supervisor=supervisor), restart
        )

    with locked(run_dir), closing(run.claim()):
        vars(run.plan)["trainer"] = run.plan.trainer.replace(shares_gpus=True)
        asyncio.run(supervise())
    return restarts


def test_faults_that_are_steps_apart_lose_no_step_and_do_not_add_up(lab, ray_cluster, unbroken):
    losses = [(2, lambda workers: workers.replicas.workers[0]), (4, lambda workers: workers._runtime.services[0])]
    first, second = train_with_losses(lab, ray_cluster, run_dir := lab.new_folder(), losses, "trainer.max_restarts=1")
    assert first >= 2 and second >= 4
    assert_identical(unbroken, run_dir)


def test_a_rollout_worker_may_be_lost_in_each_step(ray_lab, unbroken):
    async def kill_twice(_, run_dir):
        for step in (1, 4):
            while steps_done(run_dir) < step:
                await asyncio.sleep(0.005)
            ray_lab.workers.replicas.workers[0].kill()

    assert_identical(unbroken, ray_lab.run(*STATEFUL, "trainer.max_restarts=1", meanwhile=kill_twice))


@pytest.mark.parametrize("waiting", ["reward.custom_reward_function.path={}", "rollout.agent.function={}:play"])
def test_code_that_is_slow_within_its_deadline_is_no_stall(lab, tmp_path, waiting):
    (file := tmp_path / "slow.py").write_text(
        "import asyncio\n"
        "async def compute_score(solution_str):\n"
        "    return await asyncio.sleep(0 if solution_str.startswith('Answer') else 4, len(solution_str))\n"
        "async def play(task, chat):\n"
        "    return await compute_score((await chat.generate()).text)\n"
    )
    few = "trainer.total_training_steps=1", "data.val_max_samples=0", "algorithm.filter_groups.enable=false"
    assert steps_done(lab.run(*few, waiting.format(file), "reward.num_workers=1", "trainer.stall_timeout_s=2")) == 1
