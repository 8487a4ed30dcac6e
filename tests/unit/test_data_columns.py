"""What the model and the reward get from a row's columns."""

import io
import json
import re
import zipfile

import pytest

from tests.data_files import AWKWARD, CLEAN, OWN_REWARD, chat, loader, opened, pairs, prompts, verl_row, write
from verl_ext.core.errors import UserError


@pytest.fixture
def load(tmp_path):
    return loader(tmp_path)


EACH_FORMAT = pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
QUESTION = {"question": "q", "answer": "1"}


def csv_of(*rows):
    lines = [rows[0], *(row.values() for row in rows)]
    return "\n".join(",".join('"{}"'.format(cell.replace('"', '""')) for cell in line) for line in lines)


def noted(data, text):
    return any(text in note for note in data.notes)


def test_flat_answers_become_text_and_gsm8k_keeps_its_final_line(load):
    answers = {7: "7", 8.0: "8", 1e-5: "0.00001", "48/2 = <<48/2=24>>24\n#### 1,200": "1200"}
    data = load([{"question": "q", "answer": answer, "level": 3} for answer in answers], "a.jsonl")
    assert [prompt.ground_truth for prompt in prompts(data.train)] == list(answers.values())
    assert data.train.task(0).extra_info == {"level": 3}
    assert data.train.data_sources == {"default"}
    assert any("the answer is column 'answer'" in note for note in data.notes)


def test_keys_system_prompt_and_template(load):
    options = {"prompt_key": "q", "answer_key": "A", "data_source": "mine", "system_prompt": "be brief"}
    template = r"{Topic}: {prompt} in \boxed{a} or {{x}}"
    prompt = load("q,a,topic\n1+1,2,sums\n", prompt_template=template, **options).train.task(0)
    assert prompt.text == "<bos>system: be brief\nuser: sums: 1+1 in \\boxed{a} or {x}\nbot:"
    assert (prompt.ground_truth, prompt.data_source) == ("2", "mine")
    assert pairs(load("x,y,answer\n1,2,3\n", prompt_template="{x}+{y}").train) == [("1+2", "3")]
    for template, message in [("{qestion}", "no single column 'qestion'"), ("solve", "all prompts the same")]:
        with pytest.raises(UserError, match=message):
            load(CLEAN, prompt_template=template)


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("#### 72", "72"),
        ("so\n#### -1,234.5\n", "-1234.5"),
        ("so #### 3/4", "3/4"),
        (" Paris\n", "Paris"),
        ("  7 ", "7"),
        ("    return x\n", "    return x\n"),
        ("a\n#### 2. Usage", "a\n#### 2. Usage"),
    ],
)
def test_what_is_cut_from_an_answer(load, answer, truth):
    assert pairs(load([{"question": "q", "answer": answer}], "a.parquet").train) == [("q", truth)]


def test_a_heading_is_no_final_answer():
    data = opened(AWKWARD / "heading-in-answer.jsonl")
    assert [truth for _, truth in pairs(data.train)] == ["# T\ntext\n#### Licence", "x #### 1,2,300"]
    assert noted(data, "line 1: what follows '####'")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chat-from-pandas.csv", [("1+1?", "2"), ("2+2?", "2")]),
        ("nested-as-json-text.parquet", [("1+1?", "2"), ("2+2?", "4")]),
        ("content-parts.jsonl", [("1+1?", "2")]),
        ("binary-columns.parquet", [("café?", "1"), ("1+1?", "2")]),
        ("sharegpt.jsonl", [("1+1?", "2")]),
    ],
)
def test_other_spellings_of_a_row(name, expected):
    assert pairs(opened(AWKWARD / name, reward=OWN_REWARD).train) == expected


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda value: repr(value).replace("}, {", "}\n {")])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_nested_values_saved_as_text(load, name, spell):
    turns = [{"content": "it's } {", "role": "system"}, *chat('say "a"\n')]
    row = {"prompt": spell(turns), "reward_model": spell({"ground_truth": [2]}), "extra_info": spell({"hard": True})}
    data = load(csv_of(row) if name == "a.csv" else [row], name, reward=OWN_REWARD)
    prompt = data.train.task(0)
    assert (prompt.messages, prompt.ground_truth, prompt.extra_info) == (turns, [2], {"hard": True})
    assert noted(data, "'prompt' is a conversation saved as text")


@pytest.mark.parametrize("text", ['[{"from": "A", "value": 3}]', "{'a': 1}", '[{"role": "user"}] Is this JSON?'])
def test_other_json_in_a_prompt_stays_text(load, text):
    assert pairs(load([QUESTION | {"question": text}], "a.parquet").train) == [(text, "1")]


@EACH_FORMAT
@pytest.mark.parametrize(
    ("column", "text", "message"),
    [
        ("prompt", "[{'role': 'user', 'content': str(1)}]", "cannot be read as one"),
        ("prompt", '[{"role": "user", "content": "cut o', "cannot be read as one"),
        ("prompt", repr([*chat("q"), {"role": "AI", "content": "1"}]), "assistant's turn"),
        ("reward_model", "{'ground_truth': array([1])}", "'reward_model' must hold named values"),
        ("extra_info", "hard", "'extra_info' must hold named values"),
    ],
)
def test_faulty_text_in_a_later_row_is_found_at_start(load, name, column, text, message):
    row = {"prompt": "q", "reward_model": '{"ground_truth": "1"}', "extra_info": "{}"}
    with pytest.raises(UserError, match=f"2: .*{message}"):
        load([row, row | {column: text}], name, reward=OWN_REWARD)


@pytest.mark.parametrize("last", [chat(" \n"), [*chat("q"), {"role": "assistant", "content": "1"}]])
def test_a_column_of_json_conversations_is_checked_to_its_end(load, last):
    with pytest.raises(UserError, match="row 2"):
        load([{"prompt": json.dumps(turns), "answer": "1"} for turns in (chat("q"), last)], "a.parquet")


def test_bytes_are_text_where_the_writer_meant_text(load):
    row = {"prompt": [{"role": b"user", "content": "é".encode()}], "reward_model": {"ground_truth": b"1"}}
    more = {"data_source": b"mine", "extra_info": {"tags": [b"a"], "blob": b"\x80"}}
    prompt = load([row | more], "a.parquet").train.task(0)
    assert (prompt.messages, prompt.ground_truth, prompt.data_source) == (chat("é"), "1", "mine")
    assert prompt.extra_info == {"tags": ["a"], "blob": b"\x80"}
    assert load([QUESTION | {"key": b"abc"}], "a.parquet").train.task(0).extra_info == {"key": b"abc"}
    with pytest.raises(UserError, match="row 2: 'question' holds bytes that are not UTF-8"):
        load([{"question": text, "answer": "1"} for text in (b"q", b"caf\xe9")], "a.parquet")


@EACH_FORMAT
def test_roles_in_any_case_and_by_their_aliases(load, name):
    def row(*roles):
        return {"messages": [{"role": role, "content": "x"} for role in roles], "answer": "1"}

    messages = load([row("SYSTEM", "Human", "gpt", "Critic", "User")], name, system_prompt="s").train.task(0).messages
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "Critic", "user"]
    for role in ("Assistant", "model", "bot"):
        with pytest.raises(UserError, match="2: 'messages' ends with the assistant's turn"):
            load([row("user"), row("user", role)], name)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("capital-roles.jsonl", {}, "line 1: 'messages' ends with the assistant's turn"),
        ("with-images.jsonl", {}, "line 1: image 1 of 'images' cannot be used"),
        (
            "missing-template-column.jsonl",
            {"prompt_template": "{question} {choices}"},
            "line 2: 'choices' has no value",
        ),
    ],
)
def test_rows_that_would_train_on_something_else_are_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        opened(AWKWARD / name, **options)


@EACH_FORMAT
@pytest.mark.parametrize(
    ("column", "empty", "filled"),
    [("videos", [], ["a"]), ("Audio", None, {"array": [0.5]}), ("image_1", "", "a.PNG"), ("photos", "[]", "['a']")],
)
def test_media_is_refused_unless_empty(load, name, column, empty, filled):
    assert len(load([QUESTION | {column: empty}], name).train) == 1
    with pytest.raises(UserError, match=f"2: '{column}' holds (video or audio|an image or other media)"):
        load([QUESTION | {column: empty}, QUESTION | {column: filled}], name)


@EACH_FORMAT
def test_media_in_a_message_or_under_another_name(load, name):
    text, video = {"type": "text", "text": "a", "video": None}, {"type": "video", "text": None, "video": "a.mp4"}
    assert pairs(load([verl_row([text, text])], name).train) == [("a\na", "1")]
    with pytest.raises(UserError, match="2: 'prompt' has a part of type 'video'"):
        load([verl_row([text]), verl_row([text, video])], name)
    with pytest.raises(UserError, match="2: 'images' holds"):
        load([verl_row("a") | {"prompt": [chat("a")[0] | {"images": files}]} for files in ([], ["a.png"])], name)
    with pytest.raises(UserError, match="'scan' holds"):
        load([QUESTION | {"scan": {"bytes": None, "path": "a"}}], name)
    assert noted(load([QUESTION | {"image": "python:3.11"}], name), "does not see column 'image'")


def test_a_transform_may_drop_the_media(tmp_path):
    path = write(tmp_path / "t.py", "def transform(row):\n    return row | {'images': None}\n")
    assert len(opened(AWKWARD / "with-images.jsonl", transform={"path": str(path)}).train) == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("choices.jsonl", "user: Which is prime? Choices: 4\n6\n7\n9"),
        ("alpaca.jsonl", "user: Add these Input: 2 3"),
        ("system-column.jsonl", "system: Reply in French\nuser: hi"),
    ],
)
def test_the_setting_in_a_note_shows_the_model_the_column(name, text):
    [setting] = [note.partition(" set ")[2] for note in opened(AWKWARD / name).notes if "does not see" in note]
    key, value = re.match(r"""data\.(\w+)=(?:"')?([^'.]+)""", setting).groups()
    data = opened(AWKWARD / name, **{key: value})
    assert data.train.task(0).text == f"<bos>{text}\nbot:"
    assert not noted(data, "does not see")


@EACH_FORMAT
def test_only_filled_columns_that_the_prompt_lacks_are_noted(load, name):
    row = {"question": "Is 4 even? Tom asks.", "answer": "A", "A": "4", "B": "5", "passage": "Tom asks.", "level": "2"}
    data = load([row | {"input": "", "Context": ""}, row | {"input": "", "Context": "Bob"}], name)
    assert noted(data, "does not see columns 'A', 'B', 'Context'.")


def test_the_system_column_comes_before_the_system_prompt(load):
    data = load("question,answer,Role\nq,1,mine\nq,1,\n", system_key="role", system_prompt="shared")
    assert [prompt.messages[0]["content"] for prompt in prompts(data.train)] == ["mine", "shared"]
    with pytest.raises(UserError, match=r"1 of 2 training prompts.*line 3"):
        load(f"question,answer,role\nq,1,a\nq,1,{'a' * 99}\n", system_key="role", max_prompt_length=99)


@pytest.mark.parametrize(
    ("placeholder", "value", "text"),
    [
        ("{x}", ["\\pi", "it's"], "\\pi\nit's"),
        ("{x}", [3, 5], "[3, 5]"),
        ("{x}", {"B": "b", "A": 1.0}, "A: 1\nB: b"),
        ("{x}", {"text": ["a", "b"], "label": ["1", "2"]}, "1. a\n2. b"),
        ("{x}", [["a"], ["b"]], "[['a'], ['b']]"),
        ("{x|A}", ["a", "b"], "A. a\nB. b"),
        ("{x|0}", [3, 5], "0. 3\n1. 5"),
        ("{x|1}", "['a' 'b']", "1. a\n2. b"),
    ],
)
def test_lists_and_objects_in_a_template(load, placeholder, value, text):
    assert pairs(load([QUESTION | {"x": value}], "a.parquet", prompt_template=placeholder).train) == [(text, "1")]


@EACH_FORMAT
def test_a_template_column_may_be_empty_but_not_null(load, name):
    def rows(last):
        return [QUESTION | {"hint": "h"}, QUESTION | {"hint": last}]

    assert noted(load(rows(""), name, prompt_template="{prompt}{hint}"), "2: 'hint' is empty")
    with pytest.raises(UserError, match="2: 'hint' has no value"):
        load(rows(None), name, prompt_template="{prompt}{hint}")
    with pytest.raises(UserError, match="2: 'hint' is empty"):
        load(rows(""), name, prompt_template="Solve {hint}")


@pytest.mark.parametrize(
    ("row", "placeholder", "options"),
    [
        (QUESTION, "{answer}", {}),
        ({"question": "q", "Final Answer": "1"}, "{final_answer}", {}),
        ({"question": "q", "key": "1"}, "{KEY}", {"answer_key": "key"}),
        ({"question": "q", "meta": {"key": "1"}}, "{meta}", {"answer_key": "meta.key"}),
        (verl_row("q"), "{reward_model}", {}),
    ],
)
def test_the_truth_in_a_template_gives_a_warning(load, row, placeholder, options):
    options = options | {"prompt_template": "{prompt} " + placeholder}
    assert "shows the model the answer" in load([row], "a.jsonl", **options).warnings[0]


def test_other_columns_that_tell_the_answer_give_a_warning(load):
    row = QUESTION | {"solution": "so 1", "extra_info": {"answer": "1"}, "topic": "sums"}
    for options in [{"prompt_template": "{solution}"}, {"prompt_template": "{extra_info}"}, {"system_key": "answer"}]:
        assert len(load([row], "a.jsonl", **options).warnings) == 1
    assert load([row], "a.jsonl", prompt_template=r"{topic} {{answer}} \boxed{answer}").warnings == []


def test_a_zip_of_several_files_is_refused(load):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in "ab":
            archive.writestr(f"{name}.csv", "question,answer\nq,1\n")
    with pytest.raises(UserError, match="holds 2 files"):
        load(packed.getvalue(), "rows.csv.zip")
