"""Reads CSV and TSV files as people save them. Whatever is ambiguous is refused, with its line."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, tee

from verl_ext.core.errors import UserError
from verl_ext.data.readers.grid import NO_RANK, Record, header_candidates, tabulate
from verl_ext.data.table import MAX_ROW_BYTES, TOO_LARGE, Table

_HEADER_SEARCH_CHARACTERS = 2**20


def read_csv(name: str, text: str, headings: Collection[str], notes: list[str]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    delimiter, skip = _find_header(name, text, headings)
    doubts: list[str] = []
    table = tabulate(name, _records(name, text, delimiter, doubts), skip, notes, delimiter)
    # Many programs write TSV without quoting, so there a stray quote is likely. In CSV it is only worth a note.
    if doubts and delimiter == "\t":
        raise UserError(f"{doubts[0]} If they are one row, save the file as CSV or JSONL.")
    notes += doubts[:1]
    return table


def _records(name: str, text: str, delimiter: str, doubts: list[str]) -> Iterator[Record]:
    """Yield the rows that are not blank. `doubts` gets a message for each quote that may have swallowed rows."""
    for_reader, raw_lines = tee(io.StringIO(text))
    reader = csv.reader(for_reader, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if sum(map(len, cells)) > MAX_ROW_BYTES:
                raise UserError(f"{name}, line {line}: {TOO_LARGE}")
            lines = list(islice(raw_lines, reader.line_num + 1 - line))
            if len(lines) > 1 and _look_like_rows(lines, delimiter, len(cells)):
                doubts.append(
                    f"{name}, line {line}: a quote joins lines {line} to {reader.line_num} into one row, though each "
                    'looks like a row. If they are rows, put quotes around the values that hold a ", and double that ".'
                )
            if any(cell.lstrip("\ufeff").strip() for cell in cells):
                source = "".join(lines)
                yield line, [_strip_unless_quoted(cell, source) for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        quoting = f'{error}. A quoted value must end with " just before the separator; write "" for a quote inside it.'
        raise UserError(f"{name}, line {line}: {TOO_LARGE if 'limit' in str(error) else quoting}") from None


def _strip_unless_quoted(cell: str, source: str) -> str:
    """The csv module does not say which cells were quoted, so the quoted form is looked for in the `source` lines."""
    text = cell.lstrip("\ufeff")
    return text if text == text.strip() or '"{}"'.format(cell.replace('"', '""')) in source else text.strip()


def _look_like_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Say whether each line of one quoted cell would be a plausible row, which suggests a stray quote."""
    rows = [line.split(delimiter) for line in lines if line.strip()]
    is_prose = delimiter != "\t" and any(cell.startswith(" ") for row in rows for cell in row[1:])
    is_indented = not all(row[0].strip(' "') for row in rows)
    return len({len(row) for row in rows}) == 1 and len(rows[0]) >= max(width, 2) and not (is_prose or is_indented)


def _find_header(name: str, text: str, headings: Collection[str]) -> tuple[str, int]:
    """Return the delimiter and the number of rows above the header that together show the most known headings."""
    best = (",", 0)
    best_rank = NO_RANK
    for delimiter in "\t,;|" if ".tsv" in name.lower() else ",;\t|":
        with suppress(UserError):  # quotes make no sense under a wrong delimiter
            for rank, index in header_candidates(
                _records(name, text[:_HEADER_SEARCH_CHARACTERS], delimiter, []), headings
            ):
                if rank > best_rank:
                    best, best_rank = (delimiter, index), rank
    return best
