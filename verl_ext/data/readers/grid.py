"""Rows of text cells, from a CSV file or a spreadsheet: finds their header and makes a table of them."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice

import pyarrow as pa

from verl_ext.core.errors import UserError
from verl_ext.data.cells import fold
from verl_ext.data.table import Table

HEADER_WITHIN = 30
"""Rows that are searched for the header."""

Record = tuple[int, list[str]]
"""A row that is not blank, with the number of the line on which it starts."""
Rank = tuple[int, bool, int, int]
NO_RANK: Rank = (0, False, 0, 0)


def header_candidates(records: Iterable[Record], headings: Collection[str]) -> Iterator[tuple[Rank, int]]:
    """The rank and index of each row that could be the header. A rank starts with the count of known headings."""
    widest = 0
    for index, (_, cells) in enumerate(islice(records, HEADER_WITHIN)):
        known, filled = len({fold(cell) for cell in cells} & {*headings}), sum(bool(cell.strip()) for cell in cells)
        # A title is narrower than its table. Anything else with one known word in it is data.
        if known > 1 or filled > widest:
            yield (known, filled > 1, -index, filled), index
        widest = max(widest, filled)


def tabulate(name: str, records: Iterator[Record], skip: int, notes: list[str], delimiter: str | None) -> Table:
    """Every cell stays a string, so that `007` and `1/2` are kept as typed. A spreadsheet has no delimiter."""
    unit = "line" if delimiter else "row"
    header_line, header = next(islice(records, skip, None), (0, []))
    header = [cell.strip() for cell in header]
    if skip:
        notes.append(f"{name}: took {unit} {header_line} as the header and skipped what is above it.")
    names = [fold(cell) for cell in header if cell]
    if twice := [cell for cell in names if names.count(cell) > 1]:
        raise UserError(f"{name}, {unit} {header_line}: two columns are named '{twice[0]}'. Rename one.")
    columns: dict[int, list[str]] = {index: [] for index, cell in enumerate(header) if cell}
    lines = []
    width = max(columns, default=0) + 1
    for line, cells in records:
        stripped = [cell.strip() for cell in cells]
        if stripped == header:  # files that were joined end to end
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
