"""Finds the cells of a workbook that hold an error, or a formula without a result. calamine reads both as empty."""

import io
import re
import zipfile
from collections.abc import Iterator
from xml.etree.ElementTree import Element, fromstring, iterparse

from verl_ext.data.table import SuspectCell

SuspectCells = dict[tuple[int, int], SuspectCell]
"""Suspect cells by their row, counted from 1, and their column, counted from 0."""


def failed_formulas(content: bytes, sheet: str) -> SuspectCells:
    if not content.startswith(b"PK"):  # the binary .xls format, for which no reader of formulas is installed
        return {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return _in_ods(archive, sheet) if "content.xml" in archive.namelist() else _in_xlsx(archive, sheet)


def _in_xlsx(archive: zipfile.ZipFile, sheet: str) -> SuspectCells:
    def part(name: str) -> bytes:
        return archive.read(next(path for path in archive.namelist() if f"/{path}".lower().endswith(name.lower())))

    # The workbook gives each sheet a relationship id, and the .rels file gives that id's XML file.
    book = fromstring(part("/workbook.xml"))
    link = next(_attribute(entry, "id") for entry in book.iterfind(".//{*}sheet") if entry.get("name") == sheet)
    target = next(entry.attrib["Target"] for entry in fromstring(part("/workbook.xml.rels")) if entry.get("Id") == link)
    xml = part("/" + target.lstrip("./"))
    if not re.search(rb"""[<:]f[\s>/]|t=["']e["']""", xml):  # no formula (`<f>`) and no error (`t="e"`)
        return {}
    found: SuspectCells = {}
    zeros: SuspectCells = {}
    has_results = False
    for place, cell in _xlsx_cells(xml):
        formula, value = cell.findtext("{*}f"), cell.findtext("{*}v")
        if cell.get("t") == "e":
            found[place] = SuspectCell("error", value or "#N/A")
        elif formula is None:
            continue
        elif value == "0":
            zeros[place] = SuspectCell("formula", f"={formula}")
        elif value or (value is not None and cell.get("t") == "str"):
            has_results = True
        else:
            found[place] = SuspectCell("formula", f"={formula}")
    # XlsxWriter, and so pandas, stores 0 for every formula and asks the spreadsheet program to calculate them.
    is_pending = any(entry.get("fullCalcOnLoad") in ("1", "true") for entry in book.iterfind("{*}calcPr"))
    if is_pending and not has_results:
        return found | zeros
    return found


def _xlsx_cells(xml: bytes) -> Iterator[tuple[tuple[int, int], Element]]:
    number = 0
    for _, row in iterparse(io.BytesIO(xml)):
        if _name(row.tag) == "row":
            number, column = int(row.get("r", number + 1)), -1
            for cell in row.iterfind("{*}c"):
                column = _column_of(cell.attrib["r"]) if "r" in cell.attrib else column + 1
                yield (number, column), cell
            row.clear()


def _column_of(reference: str) -> int:
    """Return the column of a cell reference such as `AB7`, counted from 0."""
    letters = reference.upper().rstrip("0123456789")
    return sum((ord(letter) - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters))) - 1


def _in_ods(archive: zipfile.ZipFile, sheet: str) -> SuspectCells:
    xml = archive.read("content.xml")
    if b":formula=" not in xml:
        return {}
    found: SuspectCells = {}
    number = 1
    for _, element in iterparse(io.BytesIO(xml)):
        if _name(element.tag) == "table-row":
            found |= {(number, column): cell for column, cell in _failed_in_ods_row(element)}
            number += int(_attribute(element, "number-rows-repeated") or 1)
            element.clear()
        elif _name(element.tag) == "table":
            if _attribute(element, "name") == sheet:
                break
            found, number = {}, 1
    return found


def _failed_in_ods_row(row: Element) -> Iterator[tuple[int, SuspectCell]]:
    start = 0
    for cell in row:
        repeats = int(_attribute(cell, "number-columns-repeated") or 1)
        columns = range(start, start + repeats)
        start += repeats
        types = [value for name, value in cell.items() if _name(name) == "value-type"]
        formula, text = _attribute(cell, "formula"), cell.findtext("{*}p")
        if "error" in types or (formula and text and _attribute(cell, "string-value") == ""):
            yield from ((column, SuspectCell("error", text or "#N/A")) for column in columns)
        elif formula and not types and text is None:
            yield from ((column, SuspectCell("formula", formula.removeprefix("of:"))) for column in columns)


def _name(qualified: str) -> str:
    return qualified.rpartition("}")[2]


def _attribute(element: Element, name: str) -> str | None:
    """Return an XML attribute in any namespace, since namespaces differ between the versions of a format."""
    return next((value for key, value in element.items() if _name(key) == name), None)
