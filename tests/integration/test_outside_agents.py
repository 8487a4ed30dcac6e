"""What is trained and judged when an agent asks through the real `openai` client."""

import asyncio
import os
import re

import pytest

from tests.agents import CODE, agent_settings, dumped, said
from tests.commands import assert_identical
from tests.task import metrics_of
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


def test_a_demanded_call_is_trained_from_where_the_model_took_over_and_replays(lab, agent_model):
    agent = f"rollout.agent.function={CODE}/clients.py:demanding", "data.max_prompt_length=200"
    settings = *agent_settings(agent_model, *agent), *SETTINGS, "trainer.total_training_steps=2", "rollout.n=2"
    recorded = lab.run(*settings, "trainer.record_episodes=true")
    lines = dumped(recorded)
    assert {name for line in lines for name in line["extras"]["names"]} == {"lookup", "count"}
    replies = said(lines, "assistant")
    assert all(re.match(r"\s*<(tool_call|/?think)>", turn["text"]) for turn in replies if not turn["trained"])
    trained = sum(turn["tokens"] for turn in replies if turn["trained"])
    assert trained == sum(step["response_length/mean"] for step in metrics_of(recorded)) * len(lines) / 2
    assert all(step["rollout/log_prob_gap_max"] < 1e-4 for step in metrics_of(recorded))
    assert_identical(recorded, lab.run(*settings, f"trainer.replay_episodes={recorded}"))


def test_an_agent_that_raises_on_a_bad_reply_fails_its_episode_but_not_the_run(lab):
    agent = f"rollout.agent.function={CODE}/clients.py:structured"
    run_dir = lab.run(*SETTINGS, agent, "data.max_prompt_length=200", "rollout.n=2")
    assert metrics_of(run_dir)[0]["reward/failures"] == len(lines := dumped(run_dir)) == 4
    assert all(line["score"] == 0 and not line["left_out"] for line in lines)


def test_an_agent_that_shortens_its_history_goes_on(play):
    for line in dumped(play("compacting")):
        assert line["extras"]["asked"] == "context length exceeded"


UNCHANGED = """
import os
import openai

client = openai.{client}()

{prefix}def answer(question, style="short"):
    reply = {wait}client.responses.create(model="any", input=question)
    return f"{{question}}|{{reply.output_text}}|{{os.environ['OPENAI_AGENTS_DISABLE_TRACING']}}"
"""


@pytest.mark.parametrize(
    ("blanks", "users_key", "in_process"),
    [
        ({"client": "OpenAI", "prefix": "", "wait": ""}, None, False),
        ({"client": "AsyncOpenAI", "prefix": "async ", "wait": "await "}, "sk-of-the-user", True),
    ],
)
def test_an_agent_with_a_client_from_its_import_needs_no_glue(
    lab, tmp_path, monkeypatch, blanks, users_key, in_process
):
    for name in ("OPENAI_API_KEY", "OPENAI_AGENTS_DISABLE_TRACING"):
        monkeypatch.setenv(name, "")  # so that it is restored
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:0/v1")
    if users_key:
        monkeypatch.setenv("OPENAI_API_KEY", users_key)
    (agent := tmp_path / "agent.py").write_text(UNCHANGED.format(**blanks))
    (reward := tmp_path / "reward.py").write_text(
        "def compute_score(solution_str):\n    return {'score': len(solution_str), 'judged': solution_str}\n"
    )
    settings = f"rollout.agent.function={agent}:answer", f"reward.custom_reward_function.path={reward}", "rollout.n=2"
    for line in dumped(lab.run(*SETTINGS, *settings, f"rollout.agent.in_process={in_process}")):
        question, text, is_tracing_off = line["extras"]["judged"].split("|")
        assert question in line["prompt"] and text == line["turns"][-1]["text"] and is_tracing_off == "1"
    assert os.environ.get("OPENAI_API_KEY") == users_key
