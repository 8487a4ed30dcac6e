"""What reaches the chat template from a row, and that nothing of it is lost there."""

import json

import pytest

from tests.data_files import chat, loader, prompts
from tests.tiny import tiny_tokenizer
from verl_ext.core.errors import UserError

LOOP = "{% for m in messages if CONDITION %}{{ m.role }}:{{ m.content }} {% endfor %}"
VERBATIM = tiny_tokenizer(LOOP.replace("CONDITION", "true"))
STRICT = tiny_tokenizer(
    LOOP.replace("CONDITION", "m.role in ['user', 'assistant'] or m.role == 'system' and m == messages[0]")
)
KNOWING = tiny_tokenizer(LOOP.replace("CONDITION", "m.role in ['user', 'developer']"))
SWITCHED = tiny_tokenizer("{{ messages[0].content }} {{ 'off' if enable_thinking is false else 'on' }} {{ tone }}")
EACH_FORMAT = pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])


@pytest.fixture
def load(tmp_path):
    return loader(tmp_path)


def texts(data):
    return [task.text for task in prompts(data.train)]


def with_variables(*cells, column="chat_template_kwargs"):
    return [{"question": "q", "answer": "1", column: cell} for cell in cells]


def with_roles(*roles):
    return {"prompt": [{"role": role, "content": str(number)} for number, role in enumerate(roles)], "answer": "1"}


CELLS = [None, {"enable_thinking": False}, {"tone": "dry"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", with_variables(*CELLS)),
        ("a.parquet", with_variables(*CELLS)),
        ("a.parquet", with_variables(*map(json.dumps, CELLS), column="Chat Template Kwargs")),
        (
            "a.csv",
            'question,answer,chat_template_kwargs\nq,1,\nq,1,"{""enable_thinking"": false}"\nq,1,{\'tone\': \'dry\'}',
        ),
        ("a.csv", "question,answer,enable_thinking,chat_template_kwargs.tone\nq,1,,\nq,1,FALSE,\nq,1,1,dry"),
    ],
    ids=["jsonl", "struct", "text", "csv", "flattened"],
)
def test_a_rows_variables_go_over_the_runs(load, name, content):
    data = load(content, name, tokenizer=SWITCHED, apply_chat_template_kwargs={"enable_thinking": True, "tone": "warm"})
    assert texts(data) == ["q on warm", "q off warm", "q on dry"] and not data.warnings


@EACH_FORMAT
def test_variables_count_in_the_fingerprint_and_in_the_length(load, name):
    one, other = (load(with_variables({"enable_thinking": on}), name).train.fingerprint for on in (True, False))
    assert one != other
    for short in (1, 70):
        cells = [*({"tone": str(number)} for number in range(short)), {"tone": "a" * 99}]
        with pytest.raises(UserError, match=f"1 of {short + 1} training prompts exceed"):
            load(with_variables(*cells), name, tokenizer=SWITCHED, max_prompt_length=50)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("thinking off", "must hold named values"),
        ('{"enable_thinking": "maybe"}', "Make it true or false"),
        ('{"chat_template": "x"}', "sets 'chat_template', which is no variable"),
    ],
)
def test_faulty_variables_are_found_at_start(load, cell, message):
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        load(with_variables("{}", cell), "a.parquet")


def test_a_variable_without_effect_gives_a_warning(load):
    assert "'tones' in chat_template_kwargs has no effect" in str(
        load(with_variables(None, {"tones": "dry"}), "a.jsonl", tokenizer=SWITCHED).warnings
    )


@pytest.mark.parametrize(
    ("tokenizer", "roles", "text"),
    [
        (STRICT, ["developer", "user"], "system:0 user:1 "),
        (VERBATIM, ["Developer", "user"], "system:0 user:1 "),
        (KNOWING, ["developer", "user"], "developer:0 user:1 "),
        (STRICT, ["system", "developer", "user"], "system:0\n\n1 user:2 "),
        (VERBATIM, ["system", "developer", "critic"], "system:0 system:1 critic:2 "),
    ],
)
def test_a_developer_message_is_a_system_message_unless_the_template_knows_it(load, tokenizer, roles, text):
    assert texts(load([with_roles(*roles)], "a.jsonl", tokenizer=tokenizer, system_prompt="unused")) == [text]


@pytest.mark.parametrize("spell", [list, json.dumps])
@EACH_FORMAT
@pytest.mark.parametrize(
    ("role", "message"), [("critic", "the role 'critic'"), ("tool", "the role 'tool'"), ("system", "not the first")]
)
def test_a_message_that_the_template_drops_is_refused_at_start(load, name, spell, role, message):
    rows = [with_roles("user"), with_roles("user", role, "user")]
    with pytest.raises(UserError, match=f"2: the chat template leaves out .*{message}"):
        load([row | {"prompt": spell(row["prompt"])} for row in rows], name, tokenizer=STRICT)


@EACH_FORMAT
def test_dropped_calls_and_system_columns_are_refused_at_start(load, name):
    made = {"role": "assistant", "content": "a", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    rows = [{"prompt": [*chat("q"), turn, *chat("r")], "answer": "1"} for turn in (made | {"tool_calls": []}, made)]
    with pytest.raises(UserError, match="2: the chat template leaves out a message's 'tool_calls'"):
        load(rows, name, tokenizer=VERBATIM)
    with pytest.raises(UserError, match="2: the chat template leaves out messages of the role 'system'"):
        load(with_variables("", "be brief", column="role"), name, tokenizer=KNOWING, system_key="role")
