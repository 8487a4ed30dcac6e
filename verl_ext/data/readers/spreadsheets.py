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
    sheets = {sheet_name: records for sheet_name, grid in grids.items() if (records := _records(grid))}
    headers = {
        sheet_name: max(header_candidates(sheets[sheet_name], headings), default=(NO_RANK, 0)) for sheet_name in sheets
    }
    candidates = [sheet_name for sheet_name, (rank, _) in headers.items() if rank.known_headings] or list(sheets)
    if len(candidates) > 1:
        raise UserError(f"{name} has rows in several sheets: {', '.join(candidates)}. Save each in a file of its own.")
    if not candidates:
        return tabulate(name, iter([]), skip=0, notes=notes, delimiter=None)
    [sheet_name] = candidates
    _, skip = headers[sheet_name]
    if len(sheets) > 1:
        others = ", ".join(f"'{other}'" for other in sheets if other != sheet_name)
        notes.append(f"{name}: read the sheet '{sheet_name}'. Skipped, since no heading there is known: {others}.")
    header_row, header = sheets[sheet_name][skip]
    found = _dates_and_rounded_numbers(grids[sheet_name]) | failed_formulas(content, sheet_name)
    suspect_cells = {
        (row, header[column].strip()): cell
        for (row, column), cell in found.items()
        if row > header_row and column < len(header)
    }
    table = tabulate(name, iter(sheets[sheet_name]), skip, notes, delimiter=None)
    if not len(table) and suspect_cells:
        (row, heading), cell = min(suspect_cells.items())
        raise UserError(
            f"{name}, row {row}: '{heading}' holds {cell.text:.80} in place of a value, and no row has any. "
            "Open the file in a spreadsheet program, mend or recalculate it, and save it."
        )
    return replace(table, suspect_cells=suspect_cells)


def _dates_and_rounded_numbers(grid: list[list[Any]]) -> SuspectCells:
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
