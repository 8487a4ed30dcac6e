"""The recipes' agents, with the real openai-agents, LangGraph and smolagents, on a tiny model that calls tools."""

import re

import pytest

from tests.agents import TEMPLATE, agent_settings, call, dumped, said
from tests.commands import ROOT, assert_identical
from tests.task import metrics_of
from tests.tiny import tiny_model, tiny_tokenizer

# The tiny tokenizer spends a token on each character, and smolagents' system prompt has thousands.
SHORT_TEMPLATE = TEMPLATE.replace("else m.content)", "else m.content)[-150:]")
SETTINGS = (
    *("data.train_batch_size=2", "rollout.n=3", "data.val_max_samples=0", "algorithm.filter_groups.enable=false"),
    *("data.max_prompt_length=800", "rollout.multi_turn.max_turn_tokens=30", "rollout.agent.timeout_s=300"),
)


@pytest.fixture
def model(tmp_path, recipe):
    """Whole calls are among its tokens. smolagents demands calls, so there the ends of calls are too."""
    tokenizer = tiny_tokenizer(SHORT_TEMPLATE)
    calls = [call("add", a=a, b=2) for a in range(12)] + [call("final_answer", answer=f"7{n}") for n in range(12)]
    ends = [text.removeprefix('<tool_call>{"name": "') + "<end>" for text in calls if recipe == "with_smolagents"]
    tokenizer.add_tokens([*calls[:6], *ends])
    tokenizer.save_pretrained(tmp_path)
    network = tiny_model(vocab_size=len(tokenizer))
    network.generation_config.eos_token_id = [0, 3, *tokenizer.convert_tokens_to_ids(ends), *range(4, 10)]  # and digits
    network.save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("recipe", ["with_openai_agents", "with_langgraph", "with_smolagents"])
def test_an_unchanged_agent_trains_two_steps_and_repeats_and_replays(lab, model, recipe, monkeypatch, caplog):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    agent = f"rollout.agent.function={ROOT}/recipes/outside_agent/{recipe}.py:answer"
    settings = *agent_settings(model, agent), *SETTINGS
    first = lab.run(*settings, "trainer.record_episodes=true")
    lines, steps = dumped(first), metrics_of(first)
    assert len(steps) == 2 and all(step["actor/grad_norm"] > 0 for step in steps)
    assert all(step["rollout/log_prob_gap_max"] < 1e-4 for step in steps)
    assert not any(line["end"] == "failed" or line["left_out"] for line in lines)
    assert any(each["name"] == "add" for turn in said(lines, "assistant") for each in turn.get("calls", ()))
    assert "without effect" not in caplog.text and "each episode imports it" not in caplog.text
    if recipe == "with_smolagents":  # It rewrites calls as text, and its answer is an argument of its last call.
        assert any("Observation:" in turn["text"] for turn in said(lines, "user"))
        assert any(re.fullmatch(r"7\d+", line["response"]) for line in lines)
    else:
        assert said(lines, "tool") and {turn["segment"] for turn in said(lines, "assistant")} == {0}
    assert_identical(first, lab.run(*settings))
    assert_identical(first, lab.run(*settings, f"trainer.replay_episodes={first}"))
