"""The batched JSON reader and the check of one row per shape, against plain readings of random rows."""

import codecs
import hashlib
import json
import random
import re

import numpy as np
import pyarrow as pa
import pytest

from tests.data_files import OWN_REWARD, chat, plan_for
from verl_ext.core.errors import UserError
from verl_ext.data import checks
from verl_ext.data.columns import find_roles
from verl_ext.data.digest import table_digest
from verl_ext.data.distinct import Shape, row_codes
from verl_ext.data.messages import as_messages
from verl_ext.data.questions import SEPARATOR, question_texts
from verl_ext.data.readers.json_files import read_any_layout, read_json
from verl_ext.data.readers.json_lines import read_json_lines
from verl_ext.data.readers.text_files import decode
from verl_ext.data.table import BATCH_ROWS, Table

TEXTS = ["a", "007", "2024-01-31", "2024-01-31T10:00:00", "a: b", "é😀\u2028", 'say "\\u003a"\n', "\x7f/", " [1]", "{"]
NUMBERS = [0, 1, 1.0, -0.0, 1e16, 1e-7, 0.1 + 0.2, 2**53 + 1, 2**63, -(2**64), 10**40, float("nan"), float("inf")]


def random_value(rng, depth=0):
    kind = rng.randrange(7 if depth < 3 else 5)
    if kind < 5:
        return rng.choice([TEXTS, TEXTS, NUMBERS, NUMBERS[:9], [None, True, False, "\ud83d"]][kind])
    values = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return values if kind == 5 else dict(zip(rng.sample(["b", "a", "k:", "é"], len(values)), values, strict=True))


def random_file(rng):
    rows = [{key: random_value(rng) for key in rng.sample("wxyz", rng.randint(1, 4))} for _ in range(rng.randint(2, 5))]
    style = {"ensure_ascii": rng.random() < 0.5, "separators": rng.choice([(",", ":"), (" , ", " : "), None])}
    text = "".join(json.dumps(row, **style) + rng.choice(["\n", "\r\n", "\r", " \n \n"]) for row in rows)
    return rng.choice([b"", codecs.BOM_UTF8]) + text.encode(errors="backslashreplace")


def plain_digest(rows):
    """The fingerprint as released checkpoints hold it, from the JSON text of each cell."""
    digest = hashlib.sha256()
    for column in sorted({key for row in rows for key in row}):
        digest.update(column.encode())
        for start in range(0, len(rows), BATCH_ROWS):
            batch = rows[start : start + BATCH_ROWS]
            cells = [json.dumps(row[column]) for row in batch if column in row]
            digest.update(bytes(column in row for row in batch))
            if any(re.match(r'("\s*)?[\[{]', cell) for cell in cells):
                digest.update(json.dumps([row.get(column) for row in batch], sort_keys=True).encode())
            else:
                digest.update(np.array(list(map(len, cells)), np.int64).tobytes() + "".join(cells).encode())
    return digest.digest()


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except UserError as error:
        return str(error)


def test_jsonl_gives_the_values_lines_and_fingerprint_of_a_plain_reading():
    for seed in range(150):
        content = random_file(random.Random(seed))
        lines = enumerate(re.split(r"\r\n?|\n", content.decode("utf-8-sig")), 1)
        rows = {number: json.loads(line) for number, line in lines if line.strip()}
        columns = list(dict.fromkeys(key for row in rows.values() for key in row))
        expected = [{key: row[key] for key in columns if key in row} for row in rows.values()]
        for table in read_json_lines("a", content), read_any_layout("a", decode("a", content), (), []):
            assert (table.columns, table.lines) == (columns, list(rows)), seed
            assert repr(list(map(table.row, range(len(table))))) == repr(expected), seed  # which tells 1 from 1.0
            assert table_digest(table, None) == plain_digest(expected), seed


def test_a_key_that_only_one_batch_has():
    rows = [{"a": 1}] * BATCH_ROWS + [{"b": [2], "a": "x"}]
    table = read_json_lines("a", "\n".join(map(json.dumps, rows)).encode())
    assert (table.row(0), table.row(BATCH_ROWS), table.batch_values("b", 1)) == (rows[0], rows[-1], [[2]])
    assert table_digest(table, None) == plain_digest(rows)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"a": 1, "a": 2}', "occurs twice"),
        (b'{"a": [{"b": 1, "\\u0062": 2}]}', "occurs twice"),
        (b'{"a": 1, "a": "\\u003a"}', "occurs twice"),
        (b'{"a": 01}', "not valid JSON"),
        (b'{"a": "\t"}', "not valid JSON"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b"[1]", "must be an object"),
        (b'{"a": %b}' % (b"[" * 32 + b"]" * 32), "nested deeper"),
        (b'{"a": {"\\ud83d": %b}}' % (b"[" * 31 + b"]" * 31), "nested deeper"),
    ],
)
def test_a_faulty_line_among_sound_ones_is_named(line, message):
    deepest_allowed = b'{"a": %b}' % (b"[" * 31 + b"]" * 31)
    with pytest.raises(UserError, match=f"a, line 3: .*{message}"):
        read_json("a", b"\r\n".join([deepest_allowed, b"", line, deepest_allowed]), (), [])


ANSWERS = ["1", "so #### 2", "#### x", "", "\xa0", "null", 3, 2.5, float("nan"), None, [], ["a"], 10**30]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
CONVERSATIONS = [
    *map(chat, ["b", "c", " ", "\u2003", 7, [{"type": "text", "text": "d"}], [{"type": "image", "text": "d"}]]),
    *([{"role": role, "content": "e"}, *chat("f")] for role in ("system", "human")),
    *([*chat("g"), {"role": role, "content": "h"}] for role in ("GPT", "user")),
    *([chat("i")[0] | {"image": image}] for image in ("a.png", "a cat")),
    [*chat("j"), CALL, {"role": "tool", "content": "k"}],
    [],
]
OBJECTS = [{"ground_truth": answer} for answer in ANSWERS] + [{"answer": "4"}, {"style": "rule"}, {}, None]
CELLS = {
    "prompt": [
        CONVERSATIONS,
        ["a", "b\xa0c", "[x] d", "", "\0", None, 5, '[{"role": "user"]', *map(json.dumps, CONVERSATIONS)],
        [chat("a"), "b", repr(chat("c")), " " + json.dumps(chat("d"))],
    ],
    "answer": [ANSWERS[:6], ANSWERS],
    "reward_model": [OBJECTS, ["null", "x", "", "[]", "{x}", *map(json.dumps, OBJECTS)]],
    "extra_info": [OBJECTS, ["{}", "{x}", "", "x", 1]],
    "system": [["a", "b", " ", None]],
    "enable_thinking": [[True, False, None, "no", "maybe", 1, 2]],
    "image": [[None, "", "a cat", "a.png", [], ["a"]]],
}


def random_tables(rng):
    """The same rows as JSON and, where each column has one type, as Arrow."""
    columns = ["prompt", *rng.sample(list(CELLS)[1:], 2)]
    pools = {column: rng.choices(rng.choice(CELLS[column]), k=3) for column in columns}
    pools["prompt"] = pools["prompt"] if rng.random() < 0.5 else ["a", "b"]
    rows = [{column: rng.choice(pool) for column, pool in pools.items()} for _ in range(8)]
    yield read_json_lines("a", "\n".join(map(json.dumps, rows)).encode())
    try:
        yield Table("a", pa.Table.from_pylist(rows))
    except (pa.ArrowException, OverflowError):
        return


def test_checking_one_row_of_each_shape_finds_what_checking_all_would(monkeypatch):
    def findings(table, roles):
        notes = {}
        return outcome(checks.check_table, table, roles, notes), notes

    settings = {key: plan_for(reward=OWN_REWARD, system_key=key).data for key in (None, "system")}
    accepted = 0
    for seed in range(150):
        for table in random_tables(random.Random(seed)):
            roles = find_roles(settings["system" if "system" in table.columns else None], "a", table.columns, str)
            found = findings(table, roles)
            with monkeypatch.context() as patch:
                patch.setattr(checks, "first_rows", lambda codes: np.arange(len(codes)))
                assert found == findings(table, roles), seed
            if table.is_json and not isinstance(found[0], str):
                accepted += 1
                shown = [as_messages(value, "prompt", False) for value in table.batch_values("prompt", 0)]
                expected = [SEPARATOR.join(turn["content"] for turn in turns) for turns in shown]
                [texts] = question_texts(table, find_roles(settings[None], "a", table.columns, str), False)
                assert texts.to_pylist() == expected, seed
    assert 20 < accepted < 130


@pytest.mark.parametrize(
    "cells",
    [
        pa.array(["a", None, "a"]).dictionary_encode(),
        pa.array(["a", None, "a"], pa.string_view()),
        pa.array(['"a"', None, '"a"'], pa.json_()),
        pa.array([[("k", 1)], None, [("k", 1)]], pa.map_(pa.string(), pa.int8())),
        pa.array([[1], None, [1]], pa.list_(pa.int8(), 1)),
        pa.array([[], None, []], pa.list_(pa.string())),
        pa.array([1.5, None, 1.5], pa.float16()),
        pa.array([1, None, 1], pa.timestamp("s")),
        pa.array([1, None, 1], pa.decimal128(3)),
    ],
    ids=lambda cells: str(cells.type)[:12],
)
def test_a_null_is_told_from_a_value_of_any_arrow_type(cells):
    for shape in Shape(), None:
        codes = row_codes([pa.StructArray.from_arrays([cells], ["field"])], shape)
        assert codes[0] != codes[1] != codes[2]
