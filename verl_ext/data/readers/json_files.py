"""Reads JSON and JSONL: rows one after another, in a list, or in one object as a data frame writes it."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from verl_ext.core.errors import UserError
from verl_ext.data.cells import normalise_name
from verl_ext.data.json_table import JsonBatch, is_too_deep, json_batch, json_table
from verl_ext.data.messages import ROLE_KEYS
from verl_ext.data.readers.json_lines import DECODER, read_json_lines
from verl_ext.data.readers.text_files import decode
from verl_ext.data.table import BATCH_ROWS, MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, Table

SPACE = re.compile(r"[\s\ufeff]*")


class JsonRecord(NamedTuple):
    """One JSON value that should be a row, with the line on which it starts and its JSON text."""

    line: int
    text: str
    value: Any


def read_json(name: str, content: bytes, headings: Collection[str], notes: list[str]) -> Table:
    """Read a JSON file. Its content decides how the rows are laid out, whatever its extension says."""
    return read_json_lines(name, content) or read_any_layout(name, decode(name, content), headings, notes)


def read_any_layout(name: str, text: str, headings: Collection[str], notes: list[str]) -> Table:
    """Read JSON text value by value, and refuse the first faulty row with its line."""
    records = _records(name, text)
    first = list(islice(records, 2))
    is_one_object = len(first) == 1 and isinstance(first[0].value, dict) and not text.lstrip().startswith("[")
    if not is_one_object or (rows := _rows_within(name, first[0].value, headings)) is None:
        return table_of_records(name, chain(first, records), "line")
    notes.append(f"{name}: read its one object as a table of {len(rows)} rows.")
    numbered = (JsonRecord(number, json.dumps(row, ensure_ascii=False), row) for number, row in enumerate(rows, 1))
    return table_of_records(name, numbered, "row")


def table_of_records(name: str, records: Iterable[JsonRecord], unit: str) -> Table:
    """Check each record and make a table of them. `unit` is what messages call a record's number."""

    def batches() -> Iterator[JsonBatch]:
        checked = (_checked(record, name, unit) for record in records)
        while batch := list(islice(checked, BATCH_ROWS)):
            lines, texts, rows = zip(*batch, strict=True)
            yield json_batch(lines, [text.encode(errors="backslashreplace") for text in texts], rows)

    return json_table(name, batches(), unit)


def _checked(record: JsonRecord, name: str, unit: str) -> JsonRecord:
    if len(record.text) > MAX_ROW_BYTES:
        problem = TOO_LARGE
    elif not isinstance(record.value, dict):
        problem = (
            'a row must be an object such as {"question": "...", "answer": "..."}. '
            "From pandas, save with orient='records'."
        )
    elif is_too_deep(record.value):
        problem = TOO_DEEP
    else:
        return record
    raise UserError(f"{name}, {unit} {record.line}: {problem}")


def _rows_within(name: str, whole: dict[str, Any], headings: Collection[str]) -> list[Any] | None:
    """Return the rows within a file's only object, or None if that object is itself a row."""

    def has_heading(value: Any) -> bool:
        return isinstance(value, dict) and any(normalise_name(key) in headings for key in value)

    parts = list(whole.values())
    if not has_heading(whole):
        if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):  # pandas' orient="split"
            return [dict(zip(map(str, whole["columns"]), row, strict=True)) for row in whole["data"]]
        lists = [key for key, part in whole.items() if isinstance(part, list) and part and has_heading(part[0])]
        if len(lists) > 1:
            raise UserError(f"{name} holds several lists of rows: {', '.join(lists)}. Save each in a file of its own.")
        if lists or whole.keys() == {"schema", "data"}:  # pandas' "table", or rows beside their description
            return whole[lists[0] if lists else "data"]
        if parts and (all(map(has_heading, parts)) or all(map(str.isdecimal, whole))):  # pandas' "index"
            return [whole[label] for label in _in_order(whole)]
    if not parts or any(map(_is_conversation, parts)):
        return None
    if all(isinstance(part, dict) for part in parts):  # pandas' "columns"
        labels = _in_order({label for part in parts for label in part})
        return [{column: part[label] for column, part in whole.items() if label in part} for label in labels]
    if all(isinstance(part, list) for part in parts):  # a list for each column
        if len({len(part) for part in parts}) > 1:
            raise UserError(f"{name}: its columns differ in length. Give each column one value a row.")
        return [dict(zip(whole, row, strict=True)) for row in zip(*parts, strict=True)]
    return None


def _is_conversation(value: Any) -> bool:
    turn = value[0] if isinstance(value, list) and value else value
    return isinstance(turn, dict) and any(normalise_name(key) in ROLE_KEYS for key in turn)


def _in_order(labels: Collection[str]) -> list[str]:
    """Sort row labels, 2 before 10. The order of an object's keys means nothing in JSON."""
    return sorted(labels, key=lambda label: (len(label), label))


def _records(name: str, text: str) -> Iterator[JsonRecord]:
    # Stepping through a list by hand gives each of its rows a line number.
    in_list = text.lstrip().startswith("[")
    if in_list and not text.rstrip().endswith("]"):
        raise UserError(f"{name}: the list of rows does not end with ']'. Check that the file is whole.")
    # `end` is where the last value ended, and `stop` is where all of them do.
    end, stop = (text.index("[") + 1, text.rindex("]")) if in_list else (0, len(text))
    line = 1
    counted = 0  # the offset up to which `line` has counted the line breaks
    while (gap := SPACE.match(text, end)) and (start := gap.end()) < stop:
        line += text.count("\n", counted, start)
        counted = start
        if text[start] == ",":
            end = start + 1
            continue
        try:
            row, end = DECODER.raw_decode(text, start)
        except RecursionError:
            raise UserError(f"{name}, line {line}: {TOO_DEEP}") from None
        except ValueError as error:
            raise UserError(f"{name}, line {line}: not valid JSON ({error}). Fix or remove the row.") from None
        yield JsonRecord(line, text[start:end], row)
