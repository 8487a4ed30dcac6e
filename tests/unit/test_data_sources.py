"""Generators, and what it takes to add one."""

import pytest

from tests.data_files import CLEAN, PAIRS, TOKENIZER, opened, plan_for, write
from verl_ext.data.sources import SCHEMES
from verl_ext.data.sources.base import EXAMINED_ROWS, TaskSource
from verl_ext.data.stream import open_data


class Squares(TaskSource):
    made = 0

    def __len__(self):
        return int(self.name.partition("://")[2])

    def row(self, index):
        Squares.made += 1
        return {"question": f"{index} squared?", "answer": str(index**2), "data_source": "squares"}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(SCHEMES, "squares", lambda entry, _: [Squares(entry)])


def test_a_large_generator_mixes_with_files_and_makes_its_rows_when_they_are_drawn(tmp_path):
    Squares.made, entries = 0, ["squares://200000", str(write(tmp_path / "a.csv", CLEAN))]
    data = open_data(plan_for(train_files=entries, val_split=0.01).data, TOKENIZER)
    assert Squares.made < EXAMINED_ROWS + 100
    assert (len(data.train), len(data.validation)) == (200_002 - 512, 512)
    assert data.train.data_sources == {"squares", "default"}
    task = data.train.task(150_000)
    assert (task.ground_truth, task.data_source) == (str(task.row_index**2), "squares")
    assert data.train.task(len(data.train) - 1).ground_truth == PAIRS[-1][1]


def test_a_generators_fingerprint_follows_its_length():
    assert Squares("squares://10001").fingerprint(None) != Squares("squares://10002").fingerprint(None)


@pytest.mark.parametrize(
    ("name", "released"), [("addition/train", "964d30801c8c0bec"), ("lookup/validation", "e228d741396dc5f3")]
)
def test_built_in_tasks_keep_the_fingerprints_that_checkpoints_hold(name, released):
    assert opened(f"builtin://{name}").train.fingerprint[:16] == released
