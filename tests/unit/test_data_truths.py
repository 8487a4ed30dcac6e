"""A truth that the row has reaches the reward, wherever the row keeps it."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data_files import OWN_REWARD, TOKENIZER, loader, opened, plan_for, prompts, verl_row, write
from verl_ext.core.errors import UserError
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.stream import open_data

RULE = {"style": "rule"}
EACH_FORMAT = pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])


@pytest.fixture
def load(tmp_path):
    return loader(tmp_path)


def truths(data):
    return [task.ground_truth for task in prompts(data.train)]


@EACH_FORMAT
@pytest.mark.parametrize("reward", [OWN_REWARD, None])
@pytest.mark.parametrize(
    "columns",
    [
        {"answer": "2", "reward_model": RULE},
        {"Final Answer": 2, "reward_model": None},
        {"answer": "so\n#### 2", "solution": "long", "reward_model": RULE | {"ground_truth": " "}},
        {"solution": "2", "reward_model": {"ground_truth": float("nan")}},
        {"answer": "2", "reward_model": '{"style": "rule"}'},
        {"answer": "2", "reward_model.ground_truth": None},
        {"reward_model": RULE | {"answer": "2"}},
        {"reward_model": RULE, "extra_info": {"ground_truth": "2"}},
        {"extra_info": {"answer": "2"}},
    ],
)
def test_a_truth_beside_verls_field_is_found(load, name, reward, columns):
    assert truths(load([{"prompt": "1+1?"} | columns], name, reward=reward)) == ["2"]


@EACH_FORMAT
def test_each_row_takes_the_best_place_that_it_fills(load, name):
    rows = [verl_row("a", 0, answer="9"), verl_row("b", None, answer="2"), verl_row("c", None, answer=None)]
    data = load(rows, name, reward=OWN_REWARD)
    assert truths(data) == [0, "2", None]
    assert data.train.task(1).extra_info == {"answer": "2"}
    assert any("2: the answer is 'answer' in rows like this" in note for note in data.notes)
    with pytest.raises(UserError, match=r"3: 'reward_model\.ground_truth' is empty"):
        load(rows, name)


@EACH_FORMAT
def test_two_answers_are_ambiguous_only_in_a_row_that_needs_one(load, name):
    rows = [verl_row("a", truth, answer="2", final_answer="3") for truth in ("1", None)]
    assert truths(load(rows[:1], name)) == ["1"]
    with pytest.raises(UserError, match="2: the answer could be in 'answer' or 'final_answer'"):
        load(rows, name, reward=OWN_REWARD)


def test_the_answer_key_serves_files_of_different_shapes(tmp_path):
    files = [write(tmp_path / "a.csv", "question,gold\nq,1\n"), write(tmp_path / "b.parquet", [verl_row("r", "2")])]
    plan = plan_for(train_files=list(map(str, files)), answer_key="gold")
    assert truths(open_data(plan.data, TOKENIZER)) == ["1", "2"]
    with pytest.raises(UserError, match="No data file has the column 'gold'"):
        opened(files[1], answer_key="gold")


@pytest.mark.parametrize(
    ("key", "truth"), [("reward_model.ground_truth", "2"), ("meta.check.value", 3), ("ANSWER", "2")]
)
def test_an_explicit_answer_key(load, key, truth):
    row = verl_row("q", None, answer="2", Meta={"check": {"value": 3}})
    assert truths(load([row], "a.parquet", answer_key=key, reward=OWN_REWARD)) == [truth]


def test_a_transform_whose_first_row_has_no_answer(load, tmp_path):
    transform = {"path": str(write(tmp_path / "t.py", "def transform(row):\n    return row\n"))}
    rows = [{"prompt": "a"}, {"prompt": "b", "answer": 2}, verl_row("c", [3])]
    assert truths(load(rows, "a.jsonl", transform=transform, reward=OWN_REWARD)) == [None, "2", [3]]


def test_reward_model_as_a_parquet_map(tmp_path):
    rules = pa.array([[("ground_truth", "2")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"prompt": ["q"], "reward_model": rules}), tmp_path / "a.parquet")
    assert truths(opened(tmp_path / "a.parquet")) == ["2"]


def test_start_up_reads_one_row_of_each_kind(load, monkeypatch):
    read, find_truth = [], ColumnRoles.find_truth
    monkeypatch.setattr(ColumnRoles, "find_truth", lambda roles, row: read.append(row) or find_truth(roles, row))
    load([verl_row("q", "1" if n % 2 else None, answer=str(n)) for n in range(500)], "a.parquet")
    assert len(read) < 10
