"""Makes a table from the text cells of a CSV file or a spreadsheet, and finds their header."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from verl_ext.core.errors import UserError
from verl_ext.data.cells import normalise_name
from verl_ext.data.table import Table

HEADER_WITHIN = 30
"""How many of the first rows are searched for the header."""

Record = tuple[int, list[str]]
"""A row that is not blank, with the number of the line on which it starts."""


class HeaderRank(NamedTuple):
    """How much a row looks like the header. Ranks compare field by field, and the greatest wins."""

    known_headings: int = 0
    has_several_cells: bool = False
    negated_index: int = 0
    """Negated, so that the earlier row wins."""
    filled_cells: int = 0


NO_RANK = HeaderRank()


def header_candidates(records: Iterable[Record], headings: Collection[str]) -> Iterator[tuple[HeaderRank, int]]:
    """Yield the rank and index of each row that could be the header."""
    widest = 0
    for index, (_, cells) in enumerate(islice(records, HEADER_WITHIN)):
        known = len({normalise_name(cell) for cell in cells} & {*headings})
        filled = sum(bool(cell.strip()) for cell in cells)
        # A header is wider than the titles above it. Any other row with just one known word is data.
        if known > 1 or filled > widest:
            yield HeaderRank(known, filled > 1, -index, filled), index
        widest = max(widest, filled)


def tabulate(name: str, records: Iterator[Record], skip: int, notes: list[str], delimiter: str | None) -> Table:
    """Make a table whose header comes after `skip` records. `delimiter` is None for a spreadsheet.

    Every cell stays a string, so that `007` and `1/2` are kept as typed.
    """
    unit = "line" if delimiter else "row"
    titles = [_filled(cells) for _, cells in islice(records, skip)]
    header_line, header = next(records, (0, []))
    header = [cell.strip() for cell in header]
    if skip:
        notes.append(f"{name}: took {unit} {header_line} as the header and skipped what is above it.")
    names = [normalise_name(cell) for cell in header if cell]
    if twice := [cell for cell in names if names.count(cell) > 1]:
        raise UserError(f"{name}, {unit} {header_line}: two columns are named '{twice[0]}'. Rename one.")
    columns: dict[int, list[str]] = {index: [] for index, cell in enumerate(header) if cell}
    lines = []
    leftmost, width = min(columns, default=0), max(columns, default=0) + 1
    for line, cells in records:
        stripped = [cell.strip() for cell in cells]
        if titles and _filled(cells) in titles:  # a title again, as on printed pages or in joined files
            continue
        first = stripped[leftmost] if leftmost < len(stripped) else ""
        may_be_header = (
            len(first) < 100 and normalise_name(first) in names
        )  # a cheap test, since it is made for every row
        if may_be_header and _repeats_header(f"{name}, {unit} {line}", stripped, header):
            continue
        if any(stripped[width:]):
            quoting = f", and put double quotes around a value that contains {delimiter!r}" if delimiter else ""
            raise UserError(
                f"{name}, {unit} {line}: {len(cells)} cells, but the header on {unit} {header_line} names {width}. "
                f"Name every column{quoting}."
            )
        lines.append(line)
        for index, column in columns.items():
            column.append(cells[index] if index < len(cells) else "")
    arrays = {header[index]: pa.array(column, pa.large_string()) for index, column in columns.items()}
    return Table(name, pa.table(arrays), lines, unit=unit)


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _repeats_header(where: str, cells: list[str], header: list[str]) -> bool:
    found, names = ([normalise_name(cell) for cell in _filled(row)] for row in (cells, header))
    if sorted(found) != sorted(names):
        return False
    if found != names:
        raise UserError(f"{where}: the header comes again, in another order. Save each part in a file of its own.")
    return True
