import asyncio
import json
import pickle

import pytest

from verl_ext.config.checks import check_config
from verl_ext.config.plan import make_plan
from verl_ext.config.schema import Config
from verl_ext.core.errors import UserError
from verl_ext.core.task import Task
from verl_ext.rewards.request import RewardRequest
from verl_ext.rewards.runner import RewardRunner

PROMPT = Task(3, 17, [1], "what is 40 + 2?", "math_dapo", "42", {"level": 2})


def spec_for(**reward):
    config = Config(reward=reward, data={"max_response_length": 100})
    return make_plan(config, 0).reward


def score(spec, response="Answer: 42", length=5):
    request = RewardRequest(task=PROMPT, response=response, response_ids=[0] * length, seed=1)
    runner = RewardRunner(pickle.loads(pickle.dumps(spec)))
    return asyncio.run(runner.begin([request]))[0]


@pytest.fixture
def function(tmp_path):
    def function(result, parameters="**_", **settings):
        path = tmp_path / f"reward{len(list(tmp_path.iterdir()))}.py"
        path.write_text(f"import numpy as np\ndef compute_score({parameters}):\n    return {result}\n")
        return {"path": str(path)} | settings

    return function


def test_arguments_go_by_keyword_and_reward_kwargs_win(function):
    everything = function("{'score': 1} | given", "**given", reward_kwargs={"data_source": "other", "k": 1})
    expected = {"data_source": "other", "solution_str": "hi", "ground_truth": "42", "extra_info": {"level": 2}}
    assert score(spec_for(custom_reward_function=everything), "hi").extras == expected | {"score": 1.0, "k": 1}
    bare = score(spec_for(custom_reward_function=function("len(solution_str)", "solution_str", weight=0.5)), "four")
    assert (bare.score, bare.extras) == (2.0, {"score": 4.0, "acc": 4.0})


def test_extras_are_plain_json(function):
    result = "{'score': np.float32(1), 'acc': np.True_, 'a': np.arange(2), 'b': float('nan'), 'c': {2, 1}}"
    extras = score(spec_for(custom_reward_function=function(result))).extras
    assert json.dumps(extras) == '{"score": 1.0, "acc": true, "a": [0, 1], "b": null, "c": [1, 2]}'


@pytest.mark.parametrize("result", ["None", "'1'", "float('inf')", "{'acc': 1}", "{'score': 1, 'acc': np.nan}", "[1]"])
def test_an_unusable_result_is_an_error(function, result):
    error = score(spec_for(custom_reward_function=function(result))).error
    assert "row 17" in error and "Return a finite number" in error


def test_a_raise_gives_the_traceback_and_row(function):
    error = score(spec_for(custom_reward_function=function("1 / 0"))).error
    assert all(part in error for part in ("row 17", "return 1 / 0", "ZeroDivisionError"))


def test_several_rewards_are_weighted_and_logged_apart(function):
    result = score(spec_for(functions={"right": {"weight": 2}, "style": function("0.5", weight=-1)}))
    assert result.score == result.extras["score"] == 1.5
    assert [result.extras[key] for key in ("right/score", "style/score", "acc", "pred")] == [1, 0.5, True, "42"]
    assert "acc" not in score(spec_for(functions={"a": function("1"), "b": function("0")})).extras


@pytest.mark.parametrize(("length", "penalty"), [(80, 0), (85, -0.125), (100, -0.5)])
def test_overlong_shaping_leaves_the_raw_metrics_alone(length, penalty):
    buffer = {"enable": True, "len": 20, "penalty_factor": 0.5, "log": True}
    result = score(spec_for(reward_kwargs={"overlong_buffer_cfg": buffer}), length=length)
    assert result.score == 1 + penalty
    assert result.extras == {"score": 1, "acc": True, "pred": "42", "overlong_reward": penalty, "overlong": penalty < 0}
    assert score(spec_for(reward_kwargs={"overlong_buffer_cfg": buffer, "max_resp_len": 120}), length=length).score == 1


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"reward_kwargs": {"overlong_buffer_cfg": {"enable": True, "len": 101}}}, "from 1 to"),
        ({"reward_model": {"enable": True}}, "model_path"),
        ({"custom_reward_function": {"name": "mine"}}, "need reward.custom_reward_function.path"),
    ],
)
def test_bad_settings_are_refused(reward, message):
    with pytest.raises(UserError, match=message):
        check_config(Config(reward=reward, data={"max_response_length": 100}))
