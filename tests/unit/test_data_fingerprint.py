"""What a resume compares."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data_files import CLEAN, TOKENIZER, chat, loader, plan_for, verl_row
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


def twins(*spellings, **more):
    """Questions that come in several spellings, which the split may or may not take for copies."""
    return [{"prompt": spell(f"q{n} ?"), "answer": "1"} | more for n in range(8) for spell in spellings]


SPLIT = {"val_split": 0.2, "shuffle": True, "seed": 3}
PADDED = "question;answer\n" + "".join(f'"  q{n}\xa0";" {n}"\n q{n} ;{n}\n" ";""\n' for n in range(8))
VERL = [reordered(verl_row(f"q{n % 7}", extra_info={"z": n / 2, "a": [True, None]})) for n in range(12)]
FORMAT_1 = {
    "plain.csv": (CLEAN, {}),
    "padded.csv": (PADDED, SPLIT),
    "subset.csv": (PADDED, SPLIT | {"train_max_samples": 3}),
    "verl.jsonl": (VERL, SPLIT),
    "verl.parquet": (VERL, SPLIT),
    "bytes.parquet": (twins(str.encode, lambda text: text.replace(" ", "\xa0").encode()), SPLIT),
    "text.jsonl": (twins(str, chat, lambda text: repr(chat(text)), lambda text: json.dumps(chat(text))), SPLIT),
    "text.parquet": (twins(lambda text: json.dumps(chat(text)), extra_info='{"b": 1,  "a": 2}'), SPLIT),
    "template.jsonl": (
        twins(str, x={"b": 1, "a": 2}) + twins(str, x={"a": 2, "b": 1}),
        SPLIT | {"prompt_template": "{prompt} {x}"},
    ),
}
# The start of the training and the validation fingerprint, as the code that wrote format 1 computed them.
RECORDED = {
    "plain.csv": "b00a6f639c2707d0",
    "padded.csv": "0cbce5ee014f7de8 89f50d73bdae985d",
    "subset.csv": "9c2f3bca37ab2835 89f50d73bdae985d",
    "verl.jsonl": "2ddcca158320ec5c a496fd4fc05c7935",
    "verl.parquet": "c0dd5107de23238f cc93df6728e1d7c4",
    "bytes.parquet": "ca7e20ef553df747 09504865435ed129",
    "text.jsonl": "019f9abce453d14e 2e30da859892a36e",
    "text.parquet": "f939ecc8abbc3dde 92b7c70d548bcd4f",
    "template.jsonl": "cafe11a183789509 b6a228b1f112fbdd",
}


@pytest.mark.parametrize("name", FORMAT_1)
def test_format_1_fingerprints_never_change(load, name):
    content, options = FORMAT_1[name]
    data = load(content, name, **options)
    streams = filter(None, [data.train, data.validation])
    assert " ".join(stream.format_1_fingerprint[:16] for stream in streams) == RECORDED[name]
