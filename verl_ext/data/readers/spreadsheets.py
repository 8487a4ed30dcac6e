"""Excel and OpenDocument workbooks: the one sheet that holds the rows, with each cell as text."""

import datetime
import io
from collections.abc import Collection
from typing import Any

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from verl_ext.core.errors import UserError
from verl_ext.data.cells import as_text, fold
from verl_ext.data.readers.grid import NO_RANK, Record, header_candidates, tabulate
from verl_ext.data.table import Table


def read_workbook(name: str, file: Any, headings: Collection[str], notes: list[str]) -> Table:
    book = CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
    grids = {
        sheet.name: book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
        for sheet in book.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    }
    sheets = {title: records for title, grid in grids.items() if (records := _records(grid))}
    headers = {title: max(header_candidates(sheets[title], headings), default=(NO_RANK, 0)) for title in sheets}
    titles = [title for title, (rank, _) in headers.items() if rank[0]] or list(sheets)
    if len(titles) > 1:
        raise UserError(f"{name} has rows in several sheets: {', '.join(titles)}. Save each in a file of its own.")
    if not titles:
        return tabulate(name, iter([]), 0, notes, None)
    [title], skip = titles, headers[titles[0]][1]
    if len(sheets) > 1:
        notes.append(f"{name}: read the sheet '{title}'.")
    header_row, header = sheets[title][skip]
    for number, row in enumerate(grids[title][header_row:], header_row + 1):
        for heading, cell in zip(header, row, strict=True):
            if isinstance(cell, datetime.date | datetime.time | datetime.timedelta) and fold(heading) in headings:
                raise UserError(
                    f"{name}, row {number}: '{heading}' holds the date or time {cell}, which is what a spreadsheet "
                    "makes of 1/2 or 3:4. Format the column as text, and type the value again."
                )
    return tabulate(name, iter(sheets[title]), skip, notes, None)


def _records(grid: list[list[Any]]) -> list[Record]:
    rows = ([_text(cell) for cell in row] for row in grid)
    return [(number, cells) for number, cells in enumerate(rows, 1) if any(map(str.strip, cells))]


def _text(cell: Any) -> str:
    if isinstance(cell, float):  # a spreadsheet shows 15 digits, which hides the noise in 0.1 + 0.2
        return as_text(float(f"{cell:.15g}"))
    return str(cell).upper() if isinstance(cell, bool) else str(cell)
