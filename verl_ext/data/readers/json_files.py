"""JSON and JSONL: rows one after another, in a list, or in one object as a data frame writes it."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from verl_ext.core.errors import UserError
from verl_ext.data.cells import fold
from verl_ext.data.messages import ROLE_KEYS
from verl_ext.data.table import MAX_DEPTH, MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, Table

SPACE = re.compile(r"[\s\ufeff]*")


class Record(NamedTuple):
    line: int
    size: int
    value: Any


def read_json(name: str, text: str, headings: Collection[str], notes: list[str]) -> Table:
    """The content decides how the rows are laid out, whatever the file's extension says."""
    records = _records(name, text)
    first = list(islice(records, 2))
    is_one_object = len(first) == 1 and isinstance(first[0].value, dict) and not text.lstrip().startswith("[")
    if not is_one_object or (rows := _rows_within(name, first[0].value, headings)) is None:
        return table_of_records(name, chain(first, records), "line")
    notes.append(f"{name}: read its one object as a table of {len(rows)} rows.")
    sized = (Record(number, len(json.dumps(row, ensure_ascii=False)), row) for number, row in enumerate(rows, 1))
    return table_of_records(name, sized, "row")


def table_of_records(name: str, records: Iterable[Record], unit: str) -> Table:
    columns: dict[str, list[str | None]] = {}
    lines: list[int] = []
    for line, size, row in records:
        where = f"{name}, {unit} {line}"
        if size > MAX_ROW_BYTES:
            raise UserError(f"{where}: {TOO_LARGE}")
        if not isinstance(row, dict):
            raise UserError(
                f'{where}: a row must be an object such as {{"question": "...", "answer": "..."}}. '
                "From pandas, save with orient='records'."
            )
        if _too_deep(row, MAX_DEPTH):
            raise UserError(f"{where}: {TOO_DEEP}")
        for key in row:
            if key not in columns:
                columns[key] = [None] * len(lines)
        for key, column in columns.items():
            column.append(json.dumps(row[key]) if key in row else None)
        lines.append(line)
    arrays = {key: pa.array(column, pa.large_string()) for key, column in columns.items()}
    return Table(name, pa.table(arrays), lines, encoded=True, unit=unit)


def _rows_within(name: str, whole: dict[str, Any], headings: Collection[str]) -> list[Any] | None:
    """The rows, if the object is a table and not itself a row."""

    def has_heading(value: Any) -> bool:
        return isinstance(value, dict) and any(fold(key) in headings for key in value)

    parts = list(whole.values())
    if not has_heading(whole):
        if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):  # pandas' "split"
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
    if all(isinstance(part, list) for part in parts):
        if len({len(part) for part in parts}) > 1:
            raise UserError(f"{name}: its columns differ in length. Give each column one value a row.")
        return [dict(zip(whole, row, strict=True)) for row in zip(*parts, strict=True)]
    return None


def _is_conversation(value: Any) -> bool:
    turn = value[0] if isinstance(value, list) and value else value
    return isinstance(turn, dict) and any(fold(key) in ROLE_KEYS for key in turn)


def _in_order(labels: Collection[str]) -> list[str]:
    """The order of an object's keys means nothing, so rows follow their labels: 2 before 10."""
    return sorted(labels, key=lambda label: (len(label), label))


def _records(name: str, text: str) -> Iterator[Record]:
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    # Stepping through a list by hand gives each of its rows a line number.
    in_list = text.lstrip().startswith("[")
    if in_list and not text.rstrip().endswith("]"):
        raise UserError(f"{name}: the list of rows does not end with ']'. Check that the file is whole.")
    end, stop = (text.index("[") + 1, text.rindex("]")) if in_list else (0, len(text))
    line, counted = 1, 0
    while (gap := SPACE.match(text, end)) and (start := gap.end()) < stop:
        line, counted = line + text.count("\n", counted, start), start
        if text[start] == ",":
            end = start + 1
            continue
        try:
            row, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise UserError(f"{name}, line {line}: {TOO_DEEP}") from None
        except ValueError as error:
            raise UserError(f"{name}, line {line}: not valid JSON ({error}). Fix or remove the row.") from None
        yield Record(line, end - start, row)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a key occurs twice in one object")
    return result


def _too_deep(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_too_deep(item, levels - 1) for item in items)
