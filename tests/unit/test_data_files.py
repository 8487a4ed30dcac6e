"""Formats, folders and paths."""

import codecs
import datetime
import gzip
import io
import json
import re

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data_files import (
    AWKWARD,
    CLEAN,
    PAIRS,
    TOKENIZER,
    chat,
    loader,
    opened,
    pairs,
    plan_for,
    prompts,
    verl_row,
    write,
)
from tests.workbooks import workbook
from verl_ext.core.errors import UserError
from verl_ext.data.stream import open_data
from verl_ext.data.table import MAX_ROW_BYTES


@pytest.fixture
def load(tmp_path):
    return loader(tmp_path)


ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
GRID = [("question", "answer"), *PAIRS]


def arrow(rows, new=pa.ipc.new_stream):
    table, sink = pa.Table.from_pylist(rows), io.BytesIO()
    with new(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def save_to_disk(folder):
    for index, row in enumerate(ROWS):
        write(folder / f"data-{index}.arrow", arrow([row]))
    write(folder / "cache-1f.arrow", arrow([{"indices": 0}]))
    write(folder / "dataset_info.json", "{}")
    write(folder / "state.json", json.dumps({"_data_files": [{"filename": f"data-{n}.arrow"} for n in (0, 1)]}))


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
        ("a.csv.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True)),
        ("a.arrow", arrow(ROWS)),
        ("a.feather", arrow(ROWS, pa.ipc.new_file)),
        ("a.xlsx", workbook(about=[["Made in May"]], rows=[["Title"], [], *GRID])),
        ("a.json", json.dumps({key: {"10": ROWS[1][key], "2": ROWS[0][key]} for key in ROWS[0]})),
        ("a.json", json.dumps({"0": ROWS[0], "1": ROWS[1]})),
        ("a.json", json.dumps({"columns": GRID[0], "index": [0, 1], "data": PAIRS})),
        ("a.json", json.dumps({"schema": {"fields": []}, "data": ROWS})),
        ("a.json", json.dumps({"version": 2, "examples": ROWS})),
        ("a.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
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
        ("a.xlsx", "PK", "Cannot read"),
        ("a.txt", CLEAN, "is not a .parquet"),
        ("a.csv.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-4], "Cannot read"),
        ("a.tsv", 'question\tanswer\tlevel\nx\t"1\t2\ny\t3\t4"\n', "line 2: a quote joins lines 2 to 3"),
        ("a.json", '[["x", "1"]]', "orient='records'"),
        ("a.json", '{"question": ["x", "y"], "answer": ["1"]}', "differ in length"),
        ("a.json", '{"question": {"0": "x", "1": "y"}, "answer": {"0": "1"}}', "a.json, row 2: 'answer' is empty"),
        ("a.json", '{"train": [{"question": "x"}], "test": [{"question": "y"}]}', "several lists of rows: train, test"),
        ("a.xlsx", workbook(train=GRID, test=GRID), "several sheets: train, test"),
        ("a.xlsx", workbook(one=[*GRID, [], ["x"]]), "a.xlsx, row 5: 'answer' is empty"),
        ("a.xlsx", workbook(one=[*GRID, ["x", datetime.date(2025, 1, 2)]]), "row 4: 'answer' holds the date"),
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


def test_parquet_is_read_without_its_writers_metadata(tmp_path):
    rows = [verl_row("x", 5, extra_info=info, __index_level_0__=0) for info in ({"index": 4}, None)]
    table = pa.Table.from_pylist(rows).replace_schema_metadata({"huggingface": "{broken", "pandas": "?"})
    pq.write_table(table, tmp_path / "a.parquet")
    stream = open_data(plan_for(train_files=str(tmp_path / "a.parquet")).data, TOKENIZER).train
    assert [(p.ground_truth, p.extra_info) for p in prompts(stream)] == [(5, {"index": 4}), (5, {})]
    assert stream.data_sources == {"math_dapo"}


def test_lists_globs_and_urls(tmp_path):
    for name in "ba":
        (tmp_path / f"{name}.csv").write_text(f"question,answer\n{name},1\n")
    with fsspec.open(url := f"memory://{tmp_path.name}/c.jsonl", "w") as file:
        file.write('{"problem": "c", "answer": 1}')
    stream = open_data(plan_for(train_files=[f"{tmp_path}/*.csv", url]).data, TOKENIZER).train
    assert [text for text, _ in pairs(stream)] == ["a", "b", "c"]
    for missing in ("*.tsv", "z.csv"):
        with pytest.raises(UserError, match="No data file matches"):
            open_data(plan_for(train_files=f"{tmp_path}/{missing}").data, TOKENIZER)


def test_text_in_quotes_stays_as_typed(load):
    assert pairs(opened(AWKWARD / "indented-code.csv").train) == [("    x = 1\n    y = 2", "    return x")]
    assert pairs(load('question,answer\n" say ""a"" ", 7 \n b ," 8 "\n').train) == [(' say "a" ', "7"), ("b", "8")]


def test_a_quote_that_swallows_rows_is_named(load):
    with pytest.raises(UserError, match="line 2: a quote joins lines 2 to 4"):
        opened(AWKWARD / "stray-quote.tsv")
    assert "line 2: a quote joins lines 2 to 3" in load('question,answer\n"a,1\nis 5",2\n').notes[0]
    for name, gap, text in [
        ("a.tsv", "\t", "if a:\n\tb"),
        ("a.tsv", "\t", "\ta\nb"),
        ("a.csv", ",", "Given a, b\nadd"),
    ]:
        data = load(f'question{gap}answer\n"{text}"{gap}1\n', name)
        assert (pairs(data.train), len(data.notes)) == ([(text, "1")], 2)


def test_one_object_may_be_a_table_or_a_row(load):
    assert pairs(opened(AWKWARD / "pandas-default.json").train) == [("a", "1"), ("b", "2")]
    for prompt in (chat("x"), chat("x")[0]):
        assert pairs(load([verl_row("x") | {"prompt": prompt}], "a.json").train) == [("x", "1")]
    assert pairs(load([{"prompt": chat("x"), "answer": ["1"]}], "a.json").train) == [("x", ["1"])]


def test_a_spreadsheets_numbers_are_read_as_it_shows_them(load):
    data = load(workbook(one=[GRID[0], ["a", 7], ["b", 0.1 + 0.2], ["c", 1e-7]]), "a.xlsx")
    assert pairs(data.train) == [("a", "7"), ("b", "0.3"), ("c", "0.0000001")]


@pytest.mark.parametrize("pattern", ["", "/", "/data", "/data/*.parquet", "/d*"])
def test_shards_are_read_by_name_and_empty_ones_skipped(tmp_path, pattern):
    files = {"train-3.parquet": ROWS[1:], "train-0.parquet": ROWS[:1], "train-1.parquet": [], "train-2.parquet": b""}
    for name, content in (files | {"_SUCCESS": "", "_temporary/0.parquet": "?", "README.md": "?"}).items():
        write(tmp_path / "data" / name, content)
    data = opened(f"{tmp_path}{pattern}")
    assert pairs(data.train) == PAIRS
    assert "skipped 2 file(s) with no rows" in data.notes[0]
    assert len(data.notes) == 3


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test-00-of-01.csv", "train-00-of-01.csv"], r"several splits.*/train-\*\.csv"),
        (["main/a.csv", "other/a.csv"], "several subfolders"),
        (["a.csv", "a.tsv"], "several formats"),
        (["README.md"], "has no .parquet"),
    ],
)
def test_a_folder_that_is_not_one_set_is_refused(tmp_path, names, message):
    for name in names:
        write(tmp_path / name, CLEAN)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


def test_folders_of_the_datasets_library(tmp_path):
    save_to_disk(tmp_path / "train")
    write(tmp_path / "dataset_dict.json", '{"splits": ["train"]}')
    assert pairs(opened(tmp_path / "train").train) == pairs(opened(tmp_path).train) == PAIRS
    write(tmp_path / "dataset_dict.json", '{"splits": ["test", "train"]}')
    with pytest.raises(UserError, match=f"several splits: test, train. Name one, as in {tmp_path}/train"):
        opened(tmp_path)


def test_a_bare_hub_name_is_shown_its_spelling():
    with pytest.raises(UserError, match="hf://datasets/openai/gsm8k/"):
        opened("openai/gsm8k")
    with pytest.raises(UserError, match=r"\)\. Check the path"):
        opened("data/gsm8k.parquet")
