"""Reads Excel and OpenDocument workbooks: the one sheet that holds the rows, with each cell as text."""

import datetime
import io
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from verl_ext.core.errors import UserError
from verl_ext.data.cells import as_text
from verl_ext.data.readers.formulas import SuspectCells, failed_formulas
from verl_ext.data.readers.grid import NO_RANK, Record, header_candidates, tabulate
from verl_ext.data.table import SuspectCell, Table


def read_workbook(name: str, file: Any, headings: Collection[str], notes: list[str]) -> Table:
    book = CalamineWorkbook.from_filelike(io.BytesIO(content := file.read()))
    grids = {
        sheet.name: book.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(skip_empty_area=False)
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
        others = ", ".join(f"'{other}'" for other in sheets if other != title)
        notes.append(f"{name}: read the sheet '{title}'. Skipped, since no heading there is known: {others}.")
    header_row, header = sheets[title][skip]
    found = _converted(grids[title]) | failed_formulas(content, title)
    suspect_cells = {
        (row, header[column].strip()): cell
        for (row, column), cell in found.items()
        if row > header_row and column < len(header)
    }
    table = tabulate(name, iter(sheets[title]), skip, notes, None)
    if not len(table) and suspect_cells:
        (row, heading), cell = min(suspect_cells.items())
        raise UserError(
            f"{name}, row {row}: '{heading}' holds {cell.text:.80} in place of a value, and no row has any. "
            "Open the file in a spreadsheet program, mend or recalculate it, and save it."
        )
    return replace(table, suspect_cells=suspect_cells)


def _converted(grid: list[list[Any]]) -> SuspectCells:
    """Find dates, times, and numbers with more digits than a spreadsheet keeps. A round one such as 1E+20 is fine."""
    found: SuspectCells = {}
    for number, row in enumerate(grid, 1):
        for column, cell in enumerate(row):
            if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
                found[number, column] = SuspectCell("date", _text(cell))
            elif isinstance(cell, float) and abs(cell) >= 1e15 and cell != float(f"{cell:.5g}"):
                found[number, column] = SuspectCell("rounded", _text(cell))
    return found


def _records(grid: list[list[Any]]) -> list[Record]:
    rows = ([_text(cell) for cell in row] for row in grid)
    return [(number, cells) for number, cells in enumerate(rows, 1) if any(map(str.strip, cells))]


def _text(cell: Any) -> str:
    if isinstance(cell, float):  # a spreadsheet shows 15 digits, which hides the noise in 0.1 + 0.2
        return as_text(float(f"{cell:.15g}"))
    return str(cell).upper() if isinstance(cell, bool) else str(cell)
