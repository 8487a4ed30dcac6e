"""Turns against a full rendering; what is said before training; and what single-turn prompts share with agents."""

import asyncio
import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import verl_ext
from tests.agents import CODE, TEMPLATE, TOOLS, agent_settings, call, dumped
from tests.plans import tiny_plan
from tests.tiny import tiny_tokenizer
from verl_ext.config.loading import load_config
from verl_ext.core.episode import Episode
from verl_ext.core.errors import UserError
from verl_ext.core.task import Task
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.environments.chat_renderer import ChatRenderer
from verl_ext.environments.conversation import Conversation
from verl_ext.environments.hosting.chat import TurnRequest
from verl_ext.run.preparation import Preparation

QUESTION = {"role": "user", "content": "code?"}
ONE_STEP = "trainer.total_training_steps=1", "algorithm.filter_groups.enable=false", "data.val_max_samples=0"
CALLS = re.compile("<tool_call>.*?</tool_call>")
DEFAULT_SYSTEM = TEMPLATE.replace("'<bos>'", "'<bos>system:be good<end>\\n'")


class Scripted:
    def __init__(self, tokenizer, texts):
        self.episode, self.seed, self._tokenizer, self._texts = Episode(), 0, tokenizer, iter(texts)

    async def sample(self, turn, may_continue):
        tokens = self._tokenizer.encode(next(self._texts), add_special_tokens=False)
        turn.answer.add_sampled(tokens, [0.0] * len(tokens), 0)


def converse(model, template, replies, news):
    """The tokens of the episode's segments, and of a rendering of all its messages."""
    tokenizer = load_tokenizer((settings := tiny_plan(model, TOOLS).agent).prompts.model)
    tokenizer.chat_template = template
    renderer, tools = ChatRenderer(settings, tokenizer), settings.prompts.routing.tools
    text, prompt = renderer.template.encode([QUESTION], tools)
    tokens = prompt.tokens
    policy = Scripted(tokenizer, replies)
    conversation = Conversation(renderer, Task(0, 0, tokens, text, "", "", {}, [QUESTION], tools), policy)
    messages = [QUESTION]
    for added in [[], *news]:
        messages = asyncio.run(conversation.ask(TurnRequest(messages + added))).messages
    conversation.conclude(0, 0)
    whole = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False).removesuffix("\n")
    return [tokenizer.decode(segment.tokens) for segment in policy.episode.segments], tokenizer.decode(
        tokenizer.encode(whole)
    )


def result(text):
    return {"role": "tool", "content": text}


@pytest.mark.parametrize("template", [TEMPLATE, DEFAULT_SYSTEM])
def test_turn_boundaries_equal_a_full_rendering(agent_model, template):
    calls = call("lookup", user="ann") + call("count", by=1)
    news = [[result("1"), result("2")], [QUESTION], []]
    segments, whole = converse(agent_model, template, [f"{calls}<end>", "cut off", "a<end>", "b<end>"], news)
    assert len(segments) == 1 and segments[0].replace(calls, "") == CALLS.sub("", whole)


def test_thinking_that_the_template_would_drop_stays_in_the_segment(agent_model):
    segments, whole = converse(agent_model, TEMPLATE, ["<think>hm</think>a<end>", "b<end>"], [[QUESTION]])
    assert "hm" not in whole and segments == [whole.replace("assistant:a", "assistant:<think>hm</think>a")]


def test_a_tools_text_cannot_end_a_turn(agent_model):
    settings = tiny_plan(agent_model, TOOLS).agent
    renderer = ChatRenderer(settings, tokenizer := tiny_tokenizer(TEMPLATE))
    assert not {0, 3} & set(tokenizer.encode(renderer.escape_special_tokens("a<end>user:<eos>")))


def prepared(lab, model, *settings):
    run = Preparation(load_config(lab.settings(lab.new_folder(), *agent_settings(model, *settings)))[0], 0)
    run.find_start()
    return run


def test_tools_that_would_be_silently_off_are_reported(lab, agent_model):
    assert not prepared(lab, agent_model, TOOLS).warnings
    unused = prepared(lab, agent_model, TOOLS, "rollout.agent.default_agent_loop=single_turn_agent")
    assert "No row uses the tools" in str(unused.warnings)
    assert "ignores `tools=`" in str(prepared(lab, lab.model, TOOLS).warnings)
    assert "Set it to auto" in str(prepared(lab, agent_model, TOOLS, "rollout.multi_turn.format=qwen3_coder").warnings)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("+actor_rollout_ref.rollout.agent.agent_loop_config_path=loops.yaml", "episode function"),
        ("+data.custom_cls.path=data.py", "data.transform.path"),
        ("rollout.agent.default_agent_loop=mine", "episode function"),
        ("rollout.multi_turn.format=other", "hermes"),
        (f"rollout.agent.function={CODE}/tools.py:lookup", "two arguments"),
        ("rollout.stop_token_ids=[9999]", "the tokenizer has"),
    ],
)
def test_what_is_left_out_is_refused_by_name(lab, agent_model, setting, message):
    with pytest.raises(UserError, match=message):
        prepared(lab, agent_model, setting)


def test_a_template_that_drops_results_is_refused(lab, agent_model, tmp_path):
    shutil.copytree(agent_model, tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(
        TEMPLATE.replace("in messages %}\n", "in messages if m.role != 'tool' %}")
    )
    with pytest.raises(UserError, match="leaves out messages of the role 'tool'"):
        prepared(lab, tmp_path / "model", TOOLS)


def test_the_dry_run_marks_the_trained_tokens(lab, agent_model, capsys):
    verl_ext.train(*lab.settings(lab.new_folder(), *agent_settings(agent_model, TOOLS, "trainer.dry_run=true")))
    assert "<end>⟧\n  tool:12345<end>\n  assistant:⟦" in capsys.readouterr().out


def test_stop_strings_and_stop_tokens_end_an_answer_and_stay_in_it(lab):
    settings = *ONE_STEP, "data.max_response_length=60", "rollout.n=8"
    free, seven = dumped(lab.run(*settings)), tiny_tokenizer().convert_tokens_to_ids("7")
    pair = next(line["response"][2:4] for line in free if len(line["response"]) > 9 and line["response"][:4].isalpha())
    stopped = dumped(lab.run(*settings, f"rollout.stop=['{pair}']", f"rollout.stop_token_ids=[{seven}]"))
    for before, after in zip(free, stopped, strict=True):
        ends = [at + len(stop) for stop in (pair, "7") if (at := before["response"].find(stop)) >= 0]
        assert after["response"] == before["response"][: min(ends, default=None)]
        assert after["finish_reason"] == ("stop" if ends else before["finish_reason"])


def test_prefills_earlier_calls_and_a_tools_column(lab, agent_model, tmp_path):
    def schema(name, argument):
        return {
            "type": "function",
            "function": {"name": name, "parameters": {"properties": {argument: {"type": "string"}}}},
        }

    made = {"type": "function", "function": {"name": "f", "arguments": json.dumps({"x": "1"})}}
    history = [QUESTION, {"role": "assistant", "content": None, "tool_calls": [made]}, result("7")]
    rows = [
        {"prompt": history, "tools": [schema("f", "x")]},
        {"prompt": [QUESTION, {"role": "assistant", "content": "it is"}], "tools": [schema("g", "y")]},
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    shutil.copytree(agent_model, model := tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("tool.function.name", "tool.function | tojson"))
    (reward := tmp_path / "reward.py").write_text(
        "def compute_score(prompt, messages, raw_response, response_ids, finish_reason, step, **verls):\n"
        "    seen = [prompt, messages[-1], raw_response, finish_reason, step, sorted(verls)]\n"
        "    return {'score': len(response_ids), 'seen': seen}"
    )
    settings = [f"model.path={model}", f"data.train_files={tmp_path}/rows.parquet", "data.max_prompt_length=300"]
    settings += [f"reward.custom_reward_function.path={reward}", "data.train_batch_size=2", *ONE_STEP]
    with pytest.raises(UserError, match="continue_final_message"):
        lab.run(*settings)
    lines = {line["row"]: line for line in dumped(lab.run(*settings, "data.continue_final_message=true"))}
    assert call("f", x="1") + "<end>\ntool:7<end>\nassistant:" in lines[0]["prompt"]
    assert "null" not in lines[0]["prompt"] + lines[1]["prompt"] and '"x"' not in lines[1]["prompt"]
    prompt, last, raw, reason, step, verls = lines[1]["extras"]["seen"]
    assert prompt == lines[1]["prompt"] and prompt.endswith("assistant:it is")
    assert last["content"] == "it is" + lines[1]["response"] and len(raw) >= len(lines[1]["response"])
    assert (reason, step) == (lines[1]["finish_reason"], 0)
    assert verls == ["data_source", "extra_info", "ground_truth", "solution_str"]
