"""What is trained and judged when an agent asks through the real `openai` client."""

import asyncio

import pytest

from tests.agents import CODE, dumped, said
from tests.commands import assert_identical
from verl_ext.rollout.policy import PausableEngine

SETTINGS = (
    *("trainer.total_training_steps=1", "data.val_max_samples=0", "algorithm.filter_groups.enable=false"),
    *(
        "data.train_batch_size=2",
        "reward.reward_kwargs.overlong_buffer_cfg.enable=false",
        "rollout.agent.max_retries=0",
    ),
)


@pytest.fixture
def play(lab, tmp_path):
    (reward := tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, messages):\n"
        "    return {'score': len(solution_str), 'judged': solution_str, 'asked': messages[-2]['content']}\n"
    )
    judged = f"reward.custom_reward_function.path={reward}"
    return lambda name: lab.run(*SETTINGS, judged, f"rollout.agent.function={CODE}/clients.py:{name}")


@pytest.fixture
def slow_engine(monkeypatch):
    sample = PausableEngine.sample

    async def after_a_while(*arguments):
        await asyncio.sleep(1)
        return await sample(*arguments)

    monkeypatch.setattr(PausableEngine, "sample", after_a_while)


@pytest.mark.parametrize("agent", ["planning", "planning_in_the_chat"])
def test_the_reward_gets_the_turn_that_was_asked_for_last(play, agent):
    for line in dumped(play(agent)):
        question, answer = line["turns"][-2:]
        assert line["extras"]["asked"] == question["text"] == "answer" and answer["segment"] == 1
        assert line["extras"]["judged"] == line["response"] == answer["text"]


def test_of_several_choices_the_first_is_judged(play, tmp_path, monkeypatch):
    (notes := tmp_path / "notes").mkdir()
    monkeypatch.setenv("AGENT_CONTROL", str(notes))
    judged = [line["extras"]["judged"] for line in dumped(play("choosing"))]
    assert sorted(judged) == sorted(note.read_text() for note in notes.iterdir())


@pytest.mark.parametrize("agent", ["retrying", "retrying_by_hand", "giving_up"])
def test_a_reply_that_never_arrived_leaves_no_trace(play, slow_engine, agent):
    assert_identical(play("patient"), play(agent))


def test_an_answer_that_outlasts_its_client_is_trained_as_a_failure(play, slow_engine):
    lines = dumped(play("impatient"))
    failed = [line for line in lines if line["end"] == "failed"]
    assert failed and len(said(failed, "assistant")) == len(failed)
    assert all(line["score"] == 0 and line["advantage"] < 0 for line in failed)


def test_a_reward_for_trl_gets_the_reply_and_not_the_agents_own_prompt(lab, tmp_path):
    (file := tmp_path / "trl.py").write_text(
        "def compute_score(completions, **_):\n    return [turns[0]['role'] == 'assistant' for turns in completions]\n"
    )
    agent = f"rollout.agent.function={CODE}/clients.py:instructing"
    lines = dumped(lab.run(*SETTINGS, agent, f"reward.custom_reward_function.path={file}"))
    assert {line["score"] for line in lines} == {1}
