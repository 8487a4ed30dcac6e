"""The parts of the outside environments that need no server. tests/outside has the rest."""

import json

import pytest

from tests.plans import tiny_plan
from verl_ext.compat.nemo_gym import ORIGINAL_ROW, response_of
from verl_ext.config.rules import config_problems
from verl_ext.core.errors import UserError
from verl_ext.data.sources import open_sources
from verl_ext.data.sources.base import SourceContext


def nemo_rows(folder, *rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    [source] = open_sources([f"nemo-gym://{folder}/rows.jsonl"], SourceContext())
    return source


def test_a_row_of_nemo_gym_becomes_a_chat_and_is_kept_whole(tmp_path):
    items = [
        {"role": "user", "content": "go"},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
    ]
    original = {"responses_create_params": {"input": items, "tools": [{"type": "function", "name": "f"}]}, "x": None}
    row = nemo_rows(tmp_path, original, {"responses_create_params": {"input": "hi"}, "y": 1}).row(0)
    assert [message["role"] for message in row["prompt"]] == ["user", "assistant", "tool"]
    assert row["prompt"][1]["tool_calls"][0]["function"]["name"] == json.loads(row["tools"])[0]["function"]["name"]
    assert json.loads(row["extra_info"][ORIGINAL_ROW]) == original
    with pytest.raises(UserError, match="line 2: it has a tool of the type 'web_search'"):
        nemo_rows(tmp_path, original, {"responses_create_params": {"input": "hi", "tools": [{"type": "web_search"}]}})


def test_an_episode_becomes_a_response_without_the_results_of_malformed_calls():
    call = {"id": "a", "function": {"name": "f", "arguments": {"x": 1}}}
    results = [{"role": "tool", "tool_call_id": call_id, "content": "1"} for call_id in "ab"]
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        *results,
        {"role": "assistant", "content": "2"},
    ]
    output = response_of({}, messages)["output"]
    assert [item["type"] for item in output] == ["function_call", "function_call_output", "message"]
    assert output[0]["arguments"] == '{"x": 1}' and output[2]["content"][0]["text"] == "2"


def test_a_range_of_seeds_includes_its_ends():
    [seeds] = open_sources(["seeds://5-7"], SourceContext())
    assert [seeds.row(index)["seed"] for index in range(len(seeds))] == [5, 6, 7]
    with pytest.raises(UserError, match="no range"):
        open_sources(["seeds://7-5"], SourceContext())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["rollout.agent.openenv_url=http://a", "rollout.agent.environment=a.py:A"], "would each set the episode up"),
        (["rollout.agent.nemo_gym_url=http://a", "rollout.agent.mcp_config=a"], "Remove the other tools"),
        (["rollout.agent.mcp_config=a", "rollout.agent.function=a.py:f"], "runs its own tools"),
        (["data.train_files=verifiers://a"], "function=verifiers."),
        (["rollout.agent.function=verifiers"], "a.csv is none"),
        (["data.train_files=verifiers://a", "rollout.agent.function=verifiers", "data.system_prompt=x"], "own prompts"),
        (["data.train_files=seeds://0-9"], "no problems of its own"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(settings, message):
    [problem] = config_problems(tiny_plan("model", "data.train_files=a.csv", *settings).given)
    assert message in problem
