import asyncio
import functools
import os
import random
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from tests.tiny import tiny_tokenizer
from tests.unit.test_data import plan_for
from tests.unit.test_reward_runner import PROMPT, spec_for
from verl_ext.core.errors import RunError, UserError
from verl_ext.data.stream import open_data
from verl_ext.processes.tree import is_alive
from verl_ext.rewards import scorer
from verl_ext.rewards.request import RewardRequest

pytestmark = pytest.mark.timeout(240)

REWARDS = """
import asyncio, os, random, re, signal, sys
from pathlib import Path

def plain(solution_str):
    print("noise"), os.write(1, b"noise")
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # only the main thread may
    asyncio.run(asyncio.sleep(0))
    action, _, how_often = solution_str.partition(" ")
    marker = Path(__file__).with_name(action or "none")
    if how_often == "always" or (how_often and not marker.exists()):
        marker.touch()
        os._exit(7) if action == "die" else re.match("(a+)+b", "a" * 99)  # never lets go of the GIL
    return {"score": random.random(), "heavy": sorted({"torch", "sympy", "ray"} & {*sys.modules})}

everyone = asyncio.Barrier(8)

async def waiting(solution_str):
    first = random.random()
    if solution_str == "together":
        await everyone.wait()
    await asyncio.sleep(3600 if solution_str == "hang" else 0)
    return first + random.random()
"""


def try_reward(settings, task):
    return asyncio.run(scorer.try_reward(settings, task))[0]


def request(response="", seed=0):
    return RewardRequest(task=PROMPT, response=response, response_ids=[0], seed=seed)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return tmp_path / "rewards.py"


@asynccontextmanager
async def running(path, name="plain", workers=1, timeout_s=60):
    pool = scorer.Scorer(
        spec_for(custom_reward_function={"path": str(path), "name": name}, timeout_s=timeout_s, num_workers=workers)
    )
    await pool.start()
    try:
        yield pool
    finally:
        pids = pool.pool.pids
        await pool.close()
    assert not any(map(psutil.pid_exists, pids))


def in_loop(test):
    return functools.wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


@in_loop
async def test_calls_are_seeded_on_a_main_thread_that_ignores_sigint(path):
    async with running(path, workers=2) as pool:
        os.kill(pool.pool.pids[0], signal.SIGINT)
        results = await asyncio.gather(*(pool.score(request(seed=seed)) for seed in range(20)))
        assert [result.score for result in results] == [random.Random(seed).random() for seed in range(20)]
        assert (results[0].extras["heavy"], pool.pool.restarts) == ([], 0)
    with pytest.raises(RunError, match="closed"):
        await pool.score(request())


@in_loop
async def test_a_hang_is_killed_retried_once_and_counted(path):
    async with running(path, timeout_s=1) as pool:
        results = await asyncio.gather(*(pool.score(request(text)) for text in ("hang once", "hang always", "")))
        assert [(result.nondeterministic, result.timeouts) for result in results] == [(False, 1), (True, 2), (False, 0)]
        assert (results[0].score, pool.pool.restarts) == (random.Random(0).random(), 3)


@in_loop
async def test_a_death_is_redone_with_the_same_seed_but_not_forever(path):
    async with running(path) as pool:
        assert (await pool.score(request("die once", 5))).score == random.Random(5).random()
        error = (await pool.score(request("die always"))).error
        assert "exit status 7" in error and "row 17" in error


@in_loop
async def test_a_cancelled_call_that_hangs_is_killed_and_not_retried(path):
    async with running(path, timeout_s=1) as pool:
        calls = [asyncio.create_task(pool.score(request("hang always"))) for _ in range(2)]
        await until(path.with_name("hang").exists)
        for call in calls:
            call.cancel()
        result = await pool.score(request())
        assert (result.error, result.timeouts) == (None, 0)
        assert all(call.cancelled() for call in calls) and pool.pool.restarts == 1


@in_loop
async def test_async_calls_overlap_keep_their_own_seeds_and_survive_a_neighbours_hang(path):
    async with running(path, "waiting", timeout_s=1) as pool:
        results = await asyncio.gather(*(pool.score(request("together", seed)) for seed in range(8)))
        generators = map(random.Random, range(8))
        assert [result.score for result in results] == [each.random() + each.random() for each in generators]
        hung, fine = await asyncio.gather(pool.score(request("hang")), pool.score(request()))
        assert hung.nondeterministic and (fine.score, fine.timeouts) == (results[0].score, 0)


@in_loop
async def test_a_hung_child_dies_with_a_killed_parent(path):
    script = f"""
from verl_ext.config.schema import Config
from verl_ext.core.task import Task
from verl_ext.config.plan import make_plan
from verl_ext.rewards.scorer import try_reward
import asyncio
config = Config(reward={{"custom_reward_function": {{"path": "{path}", "name": "plain"}}}})
asyncio.run(try_reward(make_plan(config, 0).reward, Task(0, 0, [], "", "", "always", {{}})))
"""

    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            await until(path.with_name("Answer:").exists)
            children = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    assert children
    await asyncio.wait_for(until(lambda: not any(map(is_alive, children))), 60)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "No module named"),
        ("import os; os._exit(3)", "exit status 3"),
        ("def compute_score(extra_info): return extra_info['x']", "(?s)row 17.*KeyError"),
        ("def compute_score():\n    while True: pass", "did not return within 1 s"),
    ],
)
def test_a_broken_reward_is_found_by_the_trial(path, source, message):
    path.write_text(source)
    with pytest.raises(UserError, match=message):
        try_reward(spec_for(custom_reward_function={"path": str(path)}, timeout_s=1), PROMPT)


def test_the_worked_example_and_the_default_scorer_accept_the_truth():
    folder = Path(__file__).parents[2] / "recipes/dapo/own_data"
    prompt = open_data(plan_for(train_files=str(folder / "questions.csv")).data, tiny_tokenizer()).train.task(0)
    reward = try_reward(spec_for(custom_reward_function={"path": str(folder / "reward.py")}), prompt)
    assert reward.extras == {"score": 1, "acc": True, "pred": "120", "has_unit": False}
    assert try_reward(spec_for(), prompt).score == 1
