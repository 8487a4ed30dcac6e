"""A real NeMo Gym resources server. NEMO_GYM_PYTHON names a Python that has the package."""

import asyncio
import json
import os

import pytest

from tests.agents import CODE, agent_settings, dumped, said
from tests.commands import ROOT, assert_identical
from tests.servers import free_port, opened, request, serving, started
from tests.task import metrics_of
from tests.vision_families import noise_image, save_vision_family
from verl_ext.core.content import responses_block
from verl_ext.core.errors import UserError
from verl_ext.core.outages import Failure
from verl_ext.tools.nemo_gym import NemoGymServer

PYTHON = os.environ.get("NEMO_GYM_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="Install micromamba, or set NEMO_GYM_PYTHON.")
COUNT = {"type": "function", "name": "count", "strict": True, "parameters": {"type": "object", "required": ["by"]}}
FEW = "data.train_batch_size=2", "algorithm.filter_groups.enable=false", "data.val_max_samples=0"
OWN_SCORE = "reward.custom_reward_function.path=null", "trainer.record_episodes=true"


@pytest.fixture(scope="module")
def url():
    port = free_port()
    with serving([PYTHON, CODE / "nemo_gym_server.py", port], port, env=os.environ | {"PYTHONPATH": str(ROOT)}):
        yield f"http://127.0.0.1:{port}"


def test_gyms_rows_train_two_steps_and_replay_without_the_server(lab, agent_model, url, tmp_path):
    requests = [{"instructions": "count", "input": f"go {number}", "tools": [COUNT]} for number in range(4)]
    rows = [{"responses_create_params": each, "initial_count": 10, "expected_count": 10} for each in requests]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = agent_settings(agent_model, f"data.train_files={file}", "rollout.n=8", *FEW, *OWN_SCORE)
    first = lab.run(*settings, f"rollout.agent.nemo_gym_url={url}")
    lines = dumped(first)
    assert len(metrics_of(first)) == 2 and {line["score"] for line in lines} == {0, 1}
    assert any("too many" in turn["text"] for turn in said(lines, "tool"))
    for line in lines:
        assert line["prompt"].startswith("<bos>tools: count<end>\nsystem:count") and not line["left_out"]
        totals = [json.loads(turn["text"])["count"] for turn in said([line], "tool") if "error" not in turn]
        assert line["extras"]["total"] == max(totals, default=10) and line["extras"]["outputs"] >= len(totals)
        assert line["score"] == (not totals)
        assert line["extras"].keys() & {"sentiment", "verify_time"} == {"sentiment"}
    gone = f"rollout.agent.nemo_gym_url=http://127.0.0.1:{free_port()}"
    assert_identical(first, lab.run(*settings, gone, f"trainer.replay_episodes={first}"))
    with pytest.raises(UserError, match="NeMo Gym server is down"):
        lab.run(*settings, gone)


@pytest.mark.parametrize(("expected", "is_outage"), [(-1, True), (-2, True), (-3, False)])
def test_only_a_judge_that_is_down_is_an_outage(url, expected, is_outage):
    async def scenario():
        row = {"initial_count": 1, "expected_count": expected}
        messages = [{"role": "user", "content": "go"}]
        async with started(NemoGymServer(url, 10)) as provider, opened(provider, row=row, messages=messages) as session:
            await session.reset()
            assert (await session.call(request("get_counter_value"))).text == '{"count":1}'
            await session.conclude([{"role": "assistant", "content": "1", "reasoning_content": "so"}])

    with pytest.raises(Failure, match="no verdict") as caught:
        asyncio.run(scenario())
    assert caught.value.retryable and caught.value.outage == caught.value.nondeterministic == is_outage


def test_another_kind_of_server_is_refused(url):
    with pytest.raises(UserError, match="has no /verify"):
        asyncio.run(NemoGymServer(f"{url}/other", 10).discover())


def test_a_rows_image_reaches_the_model(lab, url, tmp_path):
    image, model = noise_image(0), save_vision_family(tmp_path / "model", "qwen2_5_vl")
    requests = [{"input": [{"role": "user", "content": list(map(responses_block, [text, image]))}]} for text in "ab"]
    rows = [{"responses_create_params": each, "initial_count": 1, "expected_count": 1} for each in requests]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = f"data.train_files={file}", f"rollout.agent.nemo_gym_url={url}", "trainer.total_training_steps=1"
    lines = dumped(lab.run(*agent_settings(model, *keys, *FEW, *OWN_SCORE)))
    assert lines and all(image.mark in line["prompt"] and line["score"] == 1 for line in lines)
