"""Tasksets that the real verifiers package plays and scores."""

import pytest

from tests.agents import CODE, agent_settings, dumped, said
from tests.commands import ROOT, assert_identical
from tests.task import metrics_of
from tests.vision_families import noise_image, save_vision_family
from verl_ext.compat.verifiers.episodes import EpisodePlayer
from verl_ext.core.errors import UserError

FEW = "data.train_batch_size=2", "algorithm.filter_groups.enable=false", "data.val_max_samples=0"
OWN_SCORE = "reward.custom_reward_function.path=null", "trainer.record_episodes=true"


@pytest.fixture
def train(lab, agent_model, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # verifiers keeps its work folders there.
    monkeypatch.syspath_prepend(CODE / "tasksets")
    monkeypatch.syspath_prepend(ROOT / "recipes/verifiers_taskset")
    keys = "rollout.agent.function=verifiers", "data.val_files=[]", *FEW, *OWN_SCORE
    return lambda files, *more: lab.run(*agent_settings(agent_model, f"data.train_files={files}", *keys, *more))


def test_two_tasksets_train_two_steps_that_repeat_and_replay(train):
    files = "[verifiers://tally?size=2,verifiers://larger-number?size=2]"
    first = train(files)
    lines = dumped(first)
    assert len(metrics_of(first)) == 2 and {line["data_source"] for line in lines} == {"tally", "larger-number"}
    for line in (line for line in lines if line["data_source"] == "tally"):
        assert line["score"] == 2 * line["extras"]["length"] and line["extras"]["turns"] == 1
    assert any(line["score"] > 1 for line in lines)
    assert_identical(first, train(files))
    assert_identical(first, train(files, f"trainer.replay_episodes={first}"))


def test_each_episode_has_the_tasksets_tools_to_itself(train):
    one_group = "trainer.total_training_steps=1", "data.train_batch_size=1", "rollout.agent.max_processes=2"
    limit = "rollout.agent.verifiers_config.agent.max_turns=2"
    lines = dumped(train("verifiers://tally?task.has_tools=true", *one_group, limit, "rollout.n=4"))
    assert sum(turn["text"] == "1" for turn in said(lines, "tool")) > 1
    for line in lines:
        totals = [int(turn["text"]) for turn in said([line], "tool") if turn["text"].isdigit()]
        assert totals == list(range(1, len(totals) + 1))
        assert line["extras"]["turns"] <= 2


def test_an_outage_leaves_an_episode_out_and_a_bug_does_not(train):
    entries = (
        "verifiers://tally?size=1&task.error=outage",
        "verifiers://tally?size=1&task.error=bug",
        "verifiers://tally",
    )
    few = "trainer.total_training_steps=1", "data.train_batch_size=4", "rollout.n=2", "rollout.agent.max_retries=0"
    lines = dumped(train(f"[{','.join(entries)}]", *few, "data.shuffle=false"))
    outcomes = {(line["row"], line["left_out"], "error" in line["extras"]) for line in lines if line["row"] < 3}
    assert outcomes == {(0, True, True), (1, False, True), (2, False, False)}


@pytest.mark.usefixtures("train")
@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("tally", {"agent": {"harness": {"id": "bash"}}}, "'bash' runs what the model writes"),
        ("runs-code", {}, "Program.passes runs commands"),
        ("tally", {"id": "user-sim"}, "plays exactly one role"),
        ("tally?sise=2", {}, "sise"),
        ("absent", {}, "not found"),
    ],
)
def test_what_is_unsafe_or_wrong_is_refused(name, config, message):
    with pytest.raises(UserError, match=message):
        EpisodePlayer([f"verifiers://{name}"], config)


def test_a_tasksets_images_reach_the_model(train, tmp_path):
    model = save_vision_family(tmp_path / "model", "qwen2_5_vl")
    lines = dumped(train("verifiers://pictured", f"model.path={model}", "trainer.total_training_steps=1"))
    assert {line["images"][0]["digest"] for line in lines} == {noise_image(seed).digest for seed in (0, 1)}
    assert all([turn["role"] for turn in line["turns"]] == ["assistant"] for line in lines)  # after the task's prompt
