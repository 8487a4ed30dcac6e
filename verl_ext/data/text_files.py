"""CSV, TSV, JSON and JSONL, as people save them. What cannot be read for certain is refused with its line."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa

from verl_ext.data.table import MAX_DEPTH, MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, Table
from verl_ext.errors import UserError

MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
HEADER_WITHIN = 30
"""Rows that are searched for the header."""
SPACE = re.compile(r"[\s\ufeff]*")


def fold(heading: str) -> str:
    """The form in which column names are compared."""
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


def decode(name: str, content: bytes) -> str:
    encoding = next((encoding for mark, encoding in MARKS.items() if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}: the text is not UTF-8. Save the file with that encoding.") from None
    if "\0" in text:
        raise UserError(f"{name} holds zero bytes, so it is not UTF-8 text. Save the file with that encoding.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_csv(name: str, text: str, headings: Collection[str], notes: list[str]) -> Table:
    """Every cell stays a string, so that `007` and `1/2` are kept as typed."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    delimiter, skip = _find_header(name, text, headings)
    records = _records(name, text, delimiter)
    header_line, header = next(islice(records, skip, None), (0, []))
    if skip:
        notes.append(f"{name}: took line {header_line} as the header and skipped what is above it.")
    names = [fold(cell) for cell in header if cell]
    if twice := [cell for cell in names if names.count(cell) > 1]:
        raise UserError(f"{name}, line {header_line}: two columns are named '{twice[0]}'. Rename one.")
    columns: dict[int, list[str]] = {index: [] for index, cell in enumerate(header) if cell}
    lines = []
    width = max(columns, default=0) + 1
    for line, cells in records:
        if cells == header:  # files that were joined end to end
            continue
        if any(cells[width:]):
            raise UserError(
                f"{name}, line {line}: {len(cells)} cells, but the header on line {header_line} names {width}. "
                f"Name every column, and put double quotes around a value that contains {delimiter!r}."
            )
        lines.append(line)
        for index, column in columns.items():
            column.append(cells[index] if index < len(cells) else "")
    arrays = {header[index]: pa.array(column, pa.large_string()) for index, column in columns.items()}
    return Table(name, pa.table(arrays), lines)


def _records(name: str, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if sum(map(len, cells)) > MAX_ROW_BYTES:
                raise UserError(f"{name}, line {line}: {TOO_LARGE}")
            cells = [cell.lstrip("\ufeff").strip() for cell in cells]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        quoting = f'{error}. A quoted value must end with " just before the separator; write "" for a quote inside it.'
        raise UserError(f"{name}, line {line}: {TOO_LARGE if 'limit' in str(error) else quoting}") from None


def _find_header(name: str, text: str, headings: Collection[str]) -> tuple[str, int]:
    """The delimiter and the number of rows above the header: the reading that shows the most known headings."""
    best, best_rank = (",", 0), (0, False, 0, 0)
    for delimiter in "\t,;|" if ".tsv" in name.lower() else ",;\t|":
        widest = 0
        with suppress(UserError):  # quotes make no sense under a wrong delimiter
            for index, (_, cells) in enumerate(islice(_records(name, text[: 2**20], delimiter), HEADER_WITHIN)):
                known, filled = len({fold(cell) for cell in cells} & {*headings}), sum(map(bool, cells))
                rank = (known, filled > 1, -index, filled)
                # A title is narrower than its table. Anything else with one known word in it is data.
                if (known > 1 or filled > widest) and rank > best_rank:
                    best, best_rank = (delimiter, index), rank
                widest = max(widest, filled)
    return best


def read_json(name: str, text: str) -> Table:
    """Read objects that follow one another or stand in a list, whatever the file's extension says."""
    columns: dict[str, list[str | None]] = {}
    lines: list[int] = []
    for line, row in _json_rows(name, text):
        where = f"{name}, line {line}"
        if not isinstance(row, dict):
            raise UserError(f'{where}: a row must be an object such as {{"question": "...", "answer": "..."}}.')
        if _too_deep(row, MAX_DEPTH):
            raise UserError(f"{where}: {TOO_DEEP}")
        for key in row:
            if key not in columns:
                columns[key] = [None] * len(lines)
        for key, column in columns.items():
            column.append(json.dumps(row[key]) if key in row else None)
        lines.append(line)
    arrays = {key: pa.array(column, pa.large_string()) for key, column in columns.items()}
    return Table(name, pa.table(arrays), lines, encoded=True)


def _json_rows(name: str, text: str) -> Iterator[tuple[int, Any]]:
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
        if end - start > MAX_ROW_BYTES:
            raise UserError(f"{name}, line {line}: {TOO_LARGE}")
        yield line, row


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a key occurs twice in one object")
    return result


def _too_deep(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_too_deep(item, levels - 1) for item in items)
