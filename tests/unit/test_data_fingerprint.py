"""What a resume compares."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data_files import TOKENIZER, loader, plan_for, verl_row
from verl_ext.data.stream import open_data


@pytest.fixture
def load(tmp_path):
    return loader(tmp_path)


def test_the_fingerprint_follows_content_not_paths_or_row_groups(tmp_path):
    def fingerprint(name, last, **options):
        rows = [verl_row(f"q{index}") for index in range(9)] + [last]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name, **options)
        return open_data(plan_for(train_files=str(tmp_path / name)).data, TOKENIZER).train.fingerprint

    original = fingerprint("a.parquet", verl_row("z"))
    assert original == fingerprint("b.parquet", verl_row("z"), row_group_size=3, compression="gzip")
    assert original != fingerprint("a.parquet", verl_row("y"))
    assert original != fingerprint("a.parquet", verl_row("z", "2"))


def reordered(value):
    if isinstance(value, dict):
        return {key: reordered(value[key]) for key in reversed(value)}
    return list(map(reordered, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("as_text", [False, True])
def test_the_fingerprint_ignores_key_order_and_json_whitespace(load, name, as_text):
    def fingerprint(row, **spelling):
        if as_text:
            row = {key: cell if isinstance(cell, str) else json.dumps(cell, **spelling) for key, cell in row.items()}
        return load([row] if name == "a.parquet" else json.dumps(row, **spelling), name).train.fingerprint

    def row(*tests):
        return verl_row("q", extra_info={"a": 1, "deep": {"b": 2, "tests": [{"in": n, "out": 0} for n in tests]}})

    assert fingerprint(row(1, 2)) == fingerprint(reordered(row(1, 2)), indent=2) != fingerprint(row(2, 1))


def test_the_fingerprint_sees_space_within_text(load):
    assert len({load(f'question,answer\n"{text}",1\n').train.fingerprint for text in ("a", " a")}) == 2
