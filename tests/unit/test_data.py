import codecs
import gzip
import json
import random
import re

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import processors

from tests.tiny import save_tiny, tiny_tokenizer
from verl_ext.config.plan import make_plan
from verl_ext.config.schema import Config
from verl_ext.data.addition import addition_table
from verl_ext.data.order import Order, Position
from verl_ext.data.stream import open_data
from verl_ext.data.table import MAX_ROW_BYTES
from verl_ext.data.tokenizer import load_tokenizer, stop_token_ids
from verl_ext.errors import UserError

TOKENIZER = tiny_tokenizer()
CLEAN = 'question,answer\n"one, two",007\nhalf,1/2\n'
PAIRS = [("one, two", "007"), ("half", "1/2")]


def plan_for(model=None, reward=None, **data):
    sections = {"data": {"val_split": 0, "shuffle": False} | data, "reward": reward or {}}
    return make_plan(Config(**sections, actor_rollout_ref={"model": model or {}}), 0)


@pytest.fixture
def load(tmp_path):
    def load(content, name="rows.csv", tokenizer=TOKENIZER, **data):
        if isinstance(content, list) and name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(content), tmp_path / name)
        else:
            content = "\n".join(map(json.dumps, content)) if isinstance(content, list) else content
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_data(plan_for(train_files=str(tmp_path / name), **data), tokenizer)

    return load


def prompts(stream):
    return [stream.prompt(draw) for draw in range(len(stream))]


def pairs(stream):
    return [(prompt.messages[-1]["content"], prompt.ground_truth) for prompt in prompts(stream)]


def verl_row(text, truth="1", **more):
    turns = [{"role": "user", "content": text}]
    return {"prompt": turns, "data_source": "math_dapo", "reward_model": {"ground_truth": truth}} | more


def numbered(count):
    return "question,answer\n" + "".join(f"q{index},{index}\n" for index in range(count))


def test_each_epoch_visits_every_row_once_in_its_own_order():
    first, second = ([Order(50, 3, True).locate(50 * epoch + at)[2] for at in range(50)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert first != [Order(50, 4, True).locate(at)[2] for at in range(50)]
    assert Order(50, 3, False).locate(53) == (1, 3, 3)


def test_a_move_is_validated():
    order = Order(10, 0, True)
    assert order.position(order.advance(7, 3)) == Position(1, 0)
    for cursor, draws in [(10, 0), (-1, 20), (2, -3)]:
        with pytest.raises(ValueError, match="cannot move"):
            order.advance(cursor, draws)


def test_a_fresh_stream_continues_mid_epoch_and_at_an_epoch_end(load):
    unbroken = load(numbered(7), shuffle=True).train
    expected = [unbroken.prompt(draw) for draw in range(21)]
    for cursor in (4, 7):
        resumed = load(numbered(7), shuffle=True).train
        assert [resumed.prompt(draw) for draw in range(cursor, 21)] == expected[cursor:]
    assert prompts(load(numbered(7), shuffle=True, seed=5).train) != expected[:7]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN.replace(" ", "\xa0")),
        ("a.csv", codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode()),
        ("a.CSV", "sep=;\n Question ;ANSWER;\none, two;007;\n;;\n\nhalf;1/2;\n"),
        ("a.csv", "My questions,\nExported, today\n\n" + CLEAN),
        ("a.csv", ',question,answer\n0,"one, two",007\n,question,answer\n1, half ,1/2'),
        ("a.tsv", "question\tanswer\none, two\t007\nhalf\t1/2\n".encode("utf-16")),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.jsonl", '\ufeff{"Question": "one, two", "answer": "007"}\r\n\r\n{"answer": "1/2", "Question": "half"}'),
        ("a.json", json.dumps([{"problem": q, "answer": a, "solution": "..."} for q, a in PAIRS], indent=2)),
        ("a.jsonl", [verl_row(*pair) for pair in PAIRS]),
        ("a.parquet", [verl_row(*pair) for pair in PAIRS]),
        ("a.parquet", [{"question": q, "answer": a} for q, a in PAIRS]),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_files_as_people_save_them(load, name, content):
    assert pairs(load(content, name).train) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nx,1\none, two,3\n", "a.csv, line 3: 3 cells"),
        ("a.csv", "question,answer\nx,1\n\ny,\n", "a.csv, line 4: 'answer' is empty"),
        ("a.csv", "question,answer\nx,1\n,2\n", "a.csv, line 3: 'question' is empty"),
        ("a.csv", 'question,answer\n"x,1\ny,2\n', "a.csv, line 2: unexpected end"),
        ("a.csv", "question,answer\ncafé,1\n".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("a.csv", "question,Question,answer\nx,y,1\n", "two columns are named 'question'"),
        ("a.csv", "question,problem,answer\nx,y,1\n", "data.prompt_key"),
        ("a.csv", "question,notes\nx,1\n", "data.answer_key"),
        ("a.csv", "x,1\ny,2\n", "add a header"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.xlsx", "PK", "Save a spreadsheet as CSV"),
        ("a.parquet", "PAR1", "Cannot read"),
        ("a.parquet", [verl_row("x"), verl_row(" ")], "a.parquet, row 2: 'prompt' is empty"),
        ("a.parquet", [verl_row("x"), verl_row("y", None)], "row 2: 'reward_model.ground_truth' is empty"),
        ("a.jsonl", '{"question": "x", "answer": 1}\n{"question": "y", ', "line 2: not valid JSON"),
        ("a.jsonl", '{"question": "x", "answer": 1, "answer": 2}', "occurs twice"),
        ("a.jsonl", '{"question": "\\ud83d", "answer": 1}', "line 1"),
        ("a.json", "[\n1]", "line 2: a row must be an object"),
        ("a.jsonl", '{"a": ' + "[" * 40 + "]" * 40 + "}", "nested deeper"),
        ("a.jsonl", '{"a": ' + "[" * 100_000, "nested deeper"),
        ("a.jsonl", [{"messages": [{"role": "assistant", "content": "2"}], "answer": 2}], "assistant's turn"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_doubtful_files_are_refused_with_the_place_and_cause(load, name, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(content, name)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_huge_row_is_refused(load, name):
    text = "x" * (MAX_ROW_BYTES + 1)
    with pytest.raises(UserError, match="larger than the limit"):
        load(f"question,answer\n{text},1" if name == "a.csv" else [{"question": text, "answer": "1"}], name)


def test_flat_answers_become_text_and_gsm8k_keeps_its_final_line(load):
    answers = {7: "7", 8.0: "8", 1e-5: "0.00001", "48/2 = <<48/2=24>>24\n#### 1,200": "1200"}
    data = load([{"question": "q", "answer": answer, "level": 3} for answer in answers], "a.jsonl")
    assert [prompt.ground_truth for prompt in prompts(data.train)] == list(answers.values())
    assert data.train.prompt(0).extra_info == {"level": 3}
    assert data.train.data_sources == {"default"}
    assert any("the answer is column 'answer'" in note for note in data.notes)


def test_parquet_is_read_without_its_writers_metadata(tmp_path):
    rows = [verl_row("x", 5, extra_info=info, __index_level_0__=0) for info in ({"index": 4}, None)]
    table = pa.Table.from_pylist(rows).replace_schema_metadata({"huggingface": "{broken", "pandas": "?"})
    pq.write_table(table, tmp_path / "a.parquet")
    stream = open_data(plan_for(train_files=str(tmp_path / "a.parquet")), TOKENIZER).train
    assert [(p.ground_truth, p.extra_info) for p in prompts(stream)] == [(5, {"index": 4}), (5, {})]
    assert stream.data_sources == {"math_dapo"}


def test_lists_globs_and_urls(tmp_path):
    for name in "ba":
        (tmp_path / f"{name}.csv").write_text(f"question,answer\n{name},1\n")
    with fsspec.open(url := f"memory://{tmp_path.name}/c.jsonl", "w") as file:
        file.write('{"problem": "c", "answer": 1}')
    stream = open_data(plan_for(train_files=[f"{tmp_path}/*.csv", url]), TOKENIZER).train
    assert [text for text, _ in pairs(stream)] == ["a", "b", "c"]
    for missing in ("*.tsv", "z.csv"):
        with pytest.raises(UserError, match="No data file matches"):
            open_data(plan_for(train_files=f"{tmp_path}/{missing}"), TOKENIZER)


def test_the_fingerprint_follows_content_not_paths_or_row_groups(tmp_path):
    def fingerprint(name, last, **options):
        rows = [verl_row(f"q{index}") for index in range(9)] + [last]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name, **options)
        return open_data(plan_for(train_files=str(tmp_path / name)), TOKENIZER).train.fingerprint

    original = fingerprint("a.parquet", verl_row("z"))
    assert original == fingerprint("b.parquet", verl_row("z"), row_group_size=3, compression="gzip")
    assert original != fingerprint("a.parquet", verl_row("y"))
    assert original != fingerprint("a.parquet", verl_row("z", "2"))


def test_keys_system_prompt_and_template(load):
    options = {"prompt_key": "q", "answer_key": "A", "data_source": "mine", "system_prompt": "be brief"}
    template = r"{Topic}: {prompt} in \boxed{a} or {{x}}"
    prompt = load("q,a,topic\n1+1,2,sums\n", prompt_template=template, **options).train.prompt(0)
    assert prompt.text == "<bos>system: be brief\nuser: sums: 1+1 in \\boxed{a} or {x}\nbot:"
    assert (prompt.ground_truth, prompt.data_source) == ("2", "mine")
    assert pairs(load("x,y,answer\n1,2,3\n", prompt_template="{x}+{y}").train) == [("1+2", "3")]
    for template, message in [("{qestion}", "no single column 'qestion'"), ("solve", "all prompts the same")]:
        with pytest.raises(UserError, match=message):
            load(CLEAN, prompt_template=template)


def test_a_reward_of_ones_own_needs_no_answer_column(load):
    reward = {"custom_reward_function": {"path": "reward.py"}}
    assert pairs(load("question\nx\n", reward=reward).train) == [("x", None)]


def test_chat_and_plain_prompts_get_one_bos(load):
    chat, base = tiny_tokenizer(), tiny_tokenizer(None)
    for tokenizer in (chat, base):
        adds_bos = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
        tokenizer.backend_tokenizer.post_processor = adds_bos
    for tokenizer, use, text in [(chat, None, "<bos>user: half\nbot:"), (chat, False, "half"), (base, None, "half")]:
        prompt = load(CLEAN, tokenizer=tokenizer, apply_chat_template=use).train.prompt(1)
        assert (prompt.text, prompt.token_ids[0], prompt.token_ids.count(1)) == (text, 1, 1)
    with pytest.raises(UserError, match="has no chat template"):
        load(CLEAN, tokenizer=base, apply_chat_template=True)


def test_custom_template_its_kwargs_and_all_stop_ids(tmp_path, load):
    plan = plan_for({"path": save_tiny(tmp_path), "custom_chat_template": "{{ mode }} {{ messages[0].content }}"})
    tokenizer = load_tokenizer(plan)
    assert stop_token_ids(plan, tokenizer) == (0, 3)
    data = load(CLEAN, tokenizer=tokenizer, apply_chat_template_kwargs={"mode": "think"})
    assert data.train.prompt(1).text == "think half"
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    assert stop_token_ids(plan, tokenizer) == (0,)
    with pytest.raises(UserError, match=r"model\.path"):
        load_tokenizer(plan)


def test_overlong_prompts_are_refused_at_start_dropped_or_cut(load):
    content, options = "question,answer\nab,1\n0123456789,2\n", {"max_prompt_length": 4, "apply_chat_template": False}
    with pytest.raises(UserError, match=r"1 of 2 training prompts.*10 tokens.*line 3.*filter_overlong_prompts"):
        load(content, **options)
    data = load(content, filter_overlong_prompts=True, **options)
    assert [(prompt.draw, prompt.token_ids is None) for prompt in prompts(data.train)] == [(0, False), (1, True)]
    assert re.match("1 of 2 .* dropped", data.notes[-1])
    for side, kept in {"left": "6789", "right": "0123", "middle": "0189"}.items():
        assert load(content, truncation=side, **options).train.prompt(1).token_ids == TOKENIZER.encode(kept)
    with pytest.raises(UserError, match="leave nothing"):
        load(content, filter_overlong_prompts=True, max_prompt_length=4)


def test_the_start_up_check_counts_templates_and_turns(load):
    turns = [{"role": "user", "content": "a"}] * 9
    options = {"system_prompt": "s" * 30, "prompt_template": "{prompt}" * 5}
    for row in (verl_row("a" * 40), verl_row("a") | {"prompt": turns}):
        rows = [verl_row("a"), row]
        length = len(load(rows, "a.parquet", **options).train.prompt(1).token_ids)
        assert len(load(rows, "a.parquet", max_prompt_length=length, **options).train) == 2
        with pytest.raises(UserError, match="row 2"):
            load(rows, "a.parquet", max_prompt_length=length - 1, **options)


def test_the_split_keeps_copies_of_held_out_questions_from_training(load):
    data = load(numbered(20) + numbered(20), val_split=0.1, shuffle=True)
    assert len(data.validation) == 4
    assert not {*pairs(data.validation)} & {*pairs(data.train)}
    assert len({*pairs(data.validation), *pairs(data.train)}) == 20
    rows = [prompt.row for prompt in prompts(data.validation)]
    assert rows == sorted(rows)
    assert load(numbered(20)).validation is None


def test_subsets_and_the_overlap_warning(load, tmp_path):
    (tmp_path / "val.jsonl").write_text("\n".join(json.dumps(verl_row(text)) for text in ("q9", "q1", "q1", "q2")))
    data = load(numbered(20), val_files=str(tmp_path / "val.jsonl"), train_max_samples=5, val_max_samples=3)
    assert [prompt.row for prompt in prompts(data.train)] == [0, 1, 2, 3, 4]
    assert re.match("2 of 3 validation prompts also occur in training .*line 2", *data.warnings)
    assert max(prompt.row for prompt in prompts(load(numbered(20), train_max_samples=5, shuffle=True).train)) > 4


def test_addition_never_trains_on_a_validation_pair():
    files = {"train_files": "builtin://addition/train", "val_files": "builtin://addition/validation"}
    data = open_data(plan_for(**files), TOKENIZER)
    held_out = set()
    for text, truth in pairs(data.validation):
        a, b = map(int, re.fullmatch(r"What is (\d\d) \+ (\d\d)\?", text).groups())
        assert truth == str(a + b)
        held_out |= {text, f"What is {b} + {a}?"}
    training = addition_table(files["train_files"]).arrow["prompt"].to_pylist()
    assert not held_out & {turns[0]["content"] for turns in training}
    assert (len(held_out), len(data.train), data.warnings) == (256, 8100 - 256, [])
    assert data.train.data_sources == {"addition"}


def test_a_transform_is_seeded_by_epoch_and_row_and_leaves_the_globals_alone(load, tmp_path):
    (tmp_path / "t.py").write_text(
        "import random, numpy, torch\n"
        "def transform(row):\n"
        "    noise = f'{random.random()} {numpy.random.rand()} {torch.rand(1).item()}'\n"
        "    return {'question': noise, 'answer': row['b'], 'data_source': 'made'}\n"
    )
    before = random.getstate(), np.random.get_state()[1].tolist()
    one, two = (load("a,b\nx,1\ny,2\n", transform={"path": str(tmp_path / "t.py")}).train for _ in range(2))
    drawn = [one.prompt(draw) for draw in range(4)]
    assert [two.prompt(draw) for draw in (3, 2, 1, 0)] == drawn[::-1]
    by_generator = zip(*(prompt.messages[0]["content"].split() for prompt in drawn), strict=True)
    assert [len(set(numbers)) for numbers in by_generator] == [4, 4, 4]
    assert one.data_sources == {"made"}
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize(("body", "message"), [("1 / 0", "ZeroDivisionError"), ("pass", "returned NoneType")])
def test_a_failing_transform_names_the_row(load, tmp_path, body, message):
    (tmp_path / "t.py").write_text(f"def transform(row):\n    {body}\n")
    with pytest.raises(UserError, match=f"(?s)line 2: the transform.*{message}"):
        load(CLEAN, transform={"path": str(tmp_path / "t.py")})
