"""Real OpenEnv servers. OPENENV_PYTHON names a Python that has the package."""

import asyncio
import os
from contextlib import contextmanager

import pytest

from tests.agents import CODE, agent_settings, dumped, said
from tests.commands import ROOT, assert_identical
from tests.servers import free_port, opened, request, serving, started
from tests.task import metrics_of
from tests.vision_families import noise_image
from verl_ext.core.outages import Failure
from verl_ext.tools.openenv.provider import OpenEnvServer

PYTHON = os.environ.get("OPENENV_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="`make test-outside` sets OPENENV_PYTHON.")
QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_LOG_ENABLED": "false", "GRADIO_ANALYTICS_ENABLED": "false"}
FEW = "data.train_batch_size=2", "algorithm.filter_groups.enable=false", "data.val_max_samples=0"
OWN_SCORE = "reward.custom_reward_function.path=null", "trainer.record_episodes=true"


@contextmanager
def server(*arguments):
    port = free_port()
    command = [PYTHON, *(port if argument == "PORT" else argument for argument in arguments)]
    with serving(command, port, cwd=ROOT, env=os.environ | QUIET) as process:
        yield f"http://127.0.0.1:{port}", process


def tally(sessions):
    return server(CODE / "openenv_server.py", "PORT", sessions)


def test_two_steps_resume_under_another_limit_and_replay_without_the_server(lab, agent_model):
    def train(url, *more, run_dir=None):
        keys = f"rollout.agent.openenv_url={url}", "data.train_files=seeds://7-20", "rollout.n=8"
        return lab.run(*agent_settings(agent_model, *keys, *FEW, *OWN_SCORE, *more), run_dir=run_dir)

    with tally(1) as (url, _):
        first = train(url)
        resumed = train(url, "trainer.total_training_steps=1")
    with tally(5) as (url, _):  # at another address
        assert_identical(first, train(url, run_dir=resumed))
    assert_identical(first, train(url, f"trainer.replay_episodes={first}"))
    lines = dumped(first)
    assert [step["perf/agent_retries"] for step in metrics_of(first)] == [0, 0]
    assert any(line["extras"]["done"] for line in lines) and any(0 < line["score"] < 5 for line in lines)
    for line in lines:
        assert line["turns"][0]["text"].endswith(f"\n\n0 start {7 + line['row']}")
        totals = [int(turn["text"]) for turn in said([line], "tool") if "error" not in turn]
        assert all(total < 5 for total in totals) and line["extras"]["done"] == (line["score"] >= 5)
        assert line["extras"]["done"] or line["score"] == max(totals, default=0)


def test_workers_share_one_place_and_faults_are_told_apart():
    async def episode(provider, by):
        async with opened(provider, row={"question": "abc", "other": 1}) as session:
            assert await session.reset() == "\n\n3 start 5"
            return (await session.call(request("count", by=by))).text

    async def failure_of(work):
        with pytest.raises(Failure) as caught:
            await work
        return caught.value

    async def scenario(url, process):
        async with started(OpenEnvServer(url, 10, 2)) as one, started(OpenEnvServer(url, 10, 2)) as other:
            totals = await asyncio.gather(*(episode((one, other)[by % 2], by) for by in range(8)))
            assert totals == list(map(str, range(8)))
            assert "no going back" in await episode(one, -1)
            async with opened(one) as session:
                await session.reset()
                other.timeout_s = 0.3
                full = await failure_of(episode(other, 1))  # This also outlasts the server's patience with pings.
                assert full.outage and "no free session" in full.message
                assert (await session.call(request("count", by=5))).ends_episode
                assert (await session.call(request("count", by=5))).reward == 0
            one.timeout_s = 1
            slow = await failure_of(episode(one, 1000))
            assert slow.retryable and not slow.outage
            async with opened(one) as session:
                process.kill()
                assert (await failure_of(session.reset())).outage
            assert (await failure_of(episode(one, 1))).outage

    with tally(1) as running:
        asyncio.run(scenario(*running))


def test_the_recipes_action_is_offered_as_the_tool_step():
    async def scenario(url):
        async with started(OpenEnvServer(url, 10, 1)) as provider, opened(provider) as session:
            function = provider.tools[0].schema["function"]
            assert (function["name"], list(function["parameters"]["properties"])) == ("step", ["text"])
            word = (await session.reset()).split()[-1].rstrip(".")
            assert (await session.call(request("step", text=1))).mistake == "wrong_arguments"
            assert (await session.call(request("step", text=word))).text == "Right."
            assert (await session.conclude([])).extras == {"score": 1, "acc": 1, "done": True}

    with server("-m", "uvicorn", "recipes.openenv_server.app:app", "--port", "PORT") as (url, _):
        asyncio.run(scenario(url))


def test_images_travel_both_ways():
    async def scenario(url):
        async with started(OpenEnvServer(url, 30, 1)) as provider, opened(provider, row={"image": image}) as session:
            assert (await session.reset()).parts == ("\n\n", image)
            result = await session.call(request("look"))
            assert (result.parts, result.text) == (("Here:", image), "Here:\n[image that cannot be shown]")

    image = noise_image(0)
    with server(CODE / "openenv_server.py", "PORT", 1, "look") as (url, _):
        asyncio.run(scenario(url))
