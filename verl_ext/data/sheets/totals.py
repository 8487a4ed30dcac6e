"""Finds rows of totals and subtotals. They are skipped if their figures add up, and refused if that is in doubt."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.core.errors import UserError
from verl_ext.data.sheets.values import ERROR, allowing
from verl_ext.data.table import Table, full_matches

_WORD = (
    r"(?:(?:grand|overall|sub)[ -]?)?(?:totals?|sum)|(?:gesamt|zwischen)?summe|gesamt(?:ergebnis)?|somme|suma|totaal"
    r"|totale|sous-total|total (?:général|general|geral|result|sum)|итого|всего|合计|总计|小计|合計|総計|小計|합계"
)
_END = r"(?: ?\([^()]{1,30}\))?[ :：=]*"
_TOTAL = rf"(?i:{_WORD}){_END}"
_STATISTIC = rf"(?i:(?:grand )?(?:average|avg|mean|count)){_END}"
_PHRASE = rf"(?i:[^?\n]{{1,40}} (?:{_WORD}|result|ergebnis)|(?:{_WORD}):? (?:[^?\n\d]{{1,30}}|\d+(?: \pL+)?)){_END}"
"""An ambiguous label: `Algebra Total` marks a subtotal, but `Find the total` is a question."""
_FIGURE = rf"[-−$€£( ]*\d[\d.,' \xa0]*(?:E\+\d+|[%$€£) ]*| \pL+)|{ERROR}"
_AGGREGATE = re.compile(r"=\s*(?:SUM|SUBTOTAL|AVERAGE|COUNTA?)\(", re.IGNORECASE)


class Label(NamedTuple):
    """A cell whose text may mark its row as a total."""

    column: str
    is_plain: bool
    """True if the text is just a word for a total, and the row has no question."""
    is_phrase: bool
    """True if the text has other words too, as `Algebra Total` has."""


def without_totals(
    table: Table, shown: list[str], answers: list[str], allowed: Collection[str], notes: dict[str, str]
) -> Table:
    """Return the table without its rows of totals. `shown` and `answers` are the columns that the run uses."""
    if "totals" in allowed or not (labels := _labels(table, shown, answers)):
        return table
    figures, totals = _Figures(table, answers), list[int]()
    for index, label in sorted(labels.items()):
        text = table.arrow[label.column][index].as_py().strip()
        adds_up = figures.add_up(index, totals, only_sums=label.is_phrase, min_rows=1 if label.is_plain else 2)
        if adds_up and (label.is_plain or _names_a_group(table, label.column, index, text)):
            totals.append(index)
        elif adds_up or label.is_plain:
            raise UserError(
                f"{table.where(index)}: '{label.column}' holds '{text}', so this looks like a row of totals and not "
                f"like a question. Remove the row. If it is meant, set {allowing('totals', allowed)}."
            )
    if not totals:
        return table
    note = f"skipped rows of totals like this. If they are questions, set {allowing('totals', allowed)}."
    notes.setdefault(note, table.where(totals[0]))
    kept, lines = np.delete(np.arange(len(table)), totals).tolist(), set(map(table.line, totals))
    suspect_cells = {place: cell for place, cell in table.suspect_cells.items() if place[0] not in lines}
    return replace(table, arrow=table.arrow.take(kept), lines=list(map(table.line, kept)), suspect_cells=suspect_cells)


def _labels(table: Table, shown: list[str], answers: list[str]) -> dict[int, Label]:
    """Find the rows that have a label like a total's, and no words in the other columns that the run uses."""
    labels: dict[int, Label] = {}
    for column in table.columns:
        indices = np.flatnonzero(full_matches(table.arrow[column], f"{_TOTAL}|{_STATISTIC}|{_PHRASE}"))
        if not len(indices):
            continue
        rows, others = table.arrow.take(indices), [name for name in table.columns if name != column]
        blanks = {name: full_matches(rows[name], "") for name in others}
        figures = {name: full_matches(rows[name], _FIGURE) for name in others}
        is_total, is_statistic = full_matches(rows[column], _TOTAL), full_matches(rows[column], _STATISTIC)
        phrases = indices[~(is_total | is_statistic)]
        is_in_run = np.isin(indices - 1, phrases) | np.isin(indices + 1, phrases)  # as in questions made by one pattern
        for at in np.flatnonzero(is_total | is_statistic | ~is_in_run):
            index = int(indices[at])
            filled = {name for name in others if not blanks[name][at]}
            words = {name for name in filled if not figures[name][at]}
            if words.isdisjoint(shown + answers) and (not words or words < filled):
                is_plain = is_total[at] and filled.isdisjoint(shown)
                if is_plain or index not in labels:
                    labels[index] = Label(column, is_plain, is_phrase=not (is_total[at] or is_statistic[at]))
    return labels


def _names_a_group(table: Table, column: str, index: int, label: str) -> bool:
    """Say whether a label repeats the value above it, as a spreadsheet's own subtotal `Algebra Total` does."""
    return label.rpartition(" ")[0] == table.arrow[column][index - 1].as_py().strip() != ""


class _Figures:
    """Tests whether a row adds up the rows above it. Numbers are tried with a decimal point and a decimal comma."""

    def __init__(self, table: Table, answers: list[str]) -> None:
        self._table, self._answers, self._running_sums = table, answers, cache(self._sum_column)
        formulas = (place for place, cell in table.suspect_cells.items() if _AGGREGATE.match(cell.text))
        self._lines_with_sums = {line for line, _ in formulas}

    def add_up(self, index: int, totals: list[int], only_sums: bool, min_rows: int) -> bool:
        """Say whether a figure in the row is the sum, count or mean of all rows above, or those since the last
        total.
        """
        if self._table.line(index) in self._lines_with_sums and not only_sums:
            return True
        texts = {name: self._table.arrow[name][index].as_py() for name in self._table.columns}
        columns = [name for name, text in texts.items() if re.search(r"\d", text)]
        columns = [name for name in columns if name in self._answers] or columns  # row numbers add up by chance
        blocks = [(totals[-1] + 1, []), (0, totals)] if totals else [(0, [])]
        for (start, skipped), column, point in product(blocks, columns, ".,"):
            numbers, sums = self._running_sums(column, point)
            total, count = sums[index] - sums[start] - np.nansum(numbers[skipped]), index - start - len(skipped)
            decimals = len(texts[column].partition(point)[2].strip(" %$€£"))
            rounding = 0.5 * 10.0**-decimals if decimals else 1e-6
            figures = [total] if only_sums else [total, count, total / max(count, 1)]
            if count >= min_rows and any(abs(figure - numbers[index]) <= rounding for figure in figures):
                return True
        return False

    def _sum_column(self, column: str, point: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a column's numbers, with NaN for other cells, and for each row the sum of the numbers above it."""
        grouping = "," if point == "." else "."
        texts = pc.replace_substring_regex(self._table.arrow[column], rf"[\s\xa0'%$€£{grouping}]", "")
        texts = pc.replace_substring(texts, point, ".")
        is_number = pa.array(full_matches(texts, r"-?\d{1,30}(?:\.\d+)?"))
        numbers = pc.if_else(is_number, texts, None).cast(pa.float64()).to_numpy()
        return numbers, np.append(0, np.nancumsum(numbers))
