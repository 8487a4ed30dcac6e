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
from verl_ext.data.sheets.values import ERROR, allow_override
from verl_ext.data.table import Table, full_matches

_TOTAL_WORD = (
    r"(?:(?:grand|overall|sub)[ -]?)?(?:totals?|sum)|(?:gesamt|zwischen)?summe|gesamt(?:ergebnis)?|somme|suma|totaal"
    r"|totale|sous-total|total (?:général|general|geral|result|sum)|итого|всего|合计|总计|小计|合計|総計|小計|합계"
)
_LABEL_END = r"(?: ?\([^()]{1,30}\))?[ :：=]*"
"""What may follow a label, as in `Total (USD):`."""
_TOTAL = rf"(?i:{_TOTAL_WORD}){_LABEL_END}"
_STATISTIC = rf"(?i:(?:grand )?(?:average|avg|mean|count)){_LABEL_END}"
_PHRASE = (
    rf"(?i:[^?\n]{{1,40}} (?:{_TOTAL_WORD}|result|ergebnis)"
    rf"|(?:{_TOTAL_WORD}):? (?:[^?\n\d]{{1,30}}|\d+(?: \pL+)?)){_LABEL_END}"
)
"""An ambiguous label: `Algebra Total` marks a subtotal, but `Find the total` is a question."""
_FIGURE = rf"[-−$€£( ]*\d[\d.,' \xa0]*(?:E\+\d+|[%$€£) ]*| \pL+)|{ERROR}"
"""What a row of totals holds beside its label: a number such as `$1,200`, `(35)` or `12 points`, or an error."""
_AGGREGATE = re.compile(r"=\s*(?:SUM|SUBTOTAL|AVERAGE|COUNTA?)\(", re.IGNORECASE)


class Label(NamedTuple):
    """A cell whose text may mark its row as a total."""

    column: str
    is_certain: bool
    """True if the text is just a word for a total, and the row has no question."""
    is_phrase: bool
    """True if the text has other words too, as `Algebra Total` has."""


def without_totals(
    table: Table, inputs: list[str], answers: list[str], allowed: Collection[str], notes: dict[str, str]
) -> Table:
    """Return the table without its rows of totals. `inputs` and `answers` are the columns that the run uses."""
    if "totals" in allowed or not (labels := _labels(table, inputs, answers)):
        return table
    figures = _Figures(table, answers)
    totals: list[int] = []
    for index, label in sorted(labels.items()):
        text = table.arrow[label.column][index].as_py().strip()
        adds_up = figures.add_up(index, totals, only_sums=label.is_phrase, min_rows=1 if label.is_certain else 2)
        if adds_up and (label.is_certain or _names_a_group(table, label.column, index, text)):
            totals.append(index)
        elif adds_up or label.is_certain:
            raise UserError(
                f"{table.where(index)}: '{label.column}' holds '{text}', so this looks like a row of totals and not "
                f"like a question. Remove the row. If it is meant, set {allow_override('totals', allowed)}."
            )
    if not totals:
        return table
    note = f"skipped rows of totals like this. If they are questions, set {allow_override('totals', allowed)}."
    notes.setdefault(note, table.where(totals[0]))
    kept = np.delete(np.arange(len(table)), totals).tolist()
    total_lines = set(map(table.line, totals))
    suspect_cells = {place: cell for place, cell in table.suspect_cells.items() if place[0] not in total_lines}
    return replace(table, arrow=table.arrow.take(kept), lines=list(map(table.line, kept)), suspect_cells=suspect_cells)


def _labels(table: Table, inputs: list[str], answers: list[str]) -> dict[int, Label]:
    """Find the rows that have a label like a total's, and no words in the other columns that the run uses."""
    labels: dict[int, Label] = {}
    for column in table.columns:
        indices = np.flatnonzero(full_matches(table.arrow[column], f"{_TOTAL}|{_STATISTIC}|{_PHRASE}"))
        if not len(indices):
            continue
        rows = table.arrow.take(indices)
        others = [name for name in table.columns if name != column]
        blanks = {name: full_matches(rows[name], "") for name in others}
        figures = {name: full_matches(rows[name], _FIGURE) for name in others}
        is_total, is_statistic = full_matches(rows[column], _TOTAL), full_matches(rows[column], _STATISTIC)
        phrases = indices[~(is_total | is_statistic)]
        # Such phrases in neighbouring rows are questions made from one pattern, and no subtotals.
        has_neighbour = np.isin(indices - 1, phrases) | np.isin(indices + 1, phrases)
        for at in np.flatnonzero(is_total | is_statistic | ~has_neighbour):
            index = int(indices[at])
            filled = {name for name in others if not blanks[name][at]}
            words = {name for name in filled if not figures[name][at]}
            has_only_words = bool(words) and words == filled
            if words.isdisjoint(inputs + answers) and not has_only_words:
                is_certain = is_total[at] and filled.isdisjoint(inputs)
                if is_certain or index not in labels:
                    labels[index] = Label(column, is_certain, is_phrase=not (is_total[at] or is_statistic[at]))
    return labels


def _names_a_group(table: Table, column: str, index: int, label: str) -> bool:
    """Say whether a label repeats the value above it, as a spreadsheet's own subtotal `Algebra Total` does."""
    above = table.arrow[column][index - 1].as_py().strip()
    return above != "" and label.rpartition(" ")[0] == above


class _Figures:
    """Tests whether a row adds up the rows above it. Numbers are tried with a decimal point and a decimal comma."""

    def __init__(self, table: Table, answers: list[str]) -> None:
        self._table, self._answers = table, answers
        self._running_sums = cache(self._sum_column)
        formulas = (place for place, cell in table.suspect_cells.items() if _AGGREGATE.match(cell.text))
        self._lines_with_sums = {line for line, _ in formulas}

    def add_up(self, index: int, totals: list[int], only_sums: bool, min_rows: int) -> bool:
        """Say whether a figure in row `index` is the sum, count or mean of at least `min_rows` rows above it.

        `totals` are the rows of totals found so far. A subtotal covers the rows since the last of them, and a grand
        total covers all rows but them.
        """
        if self._table.line(index) in self._lines_with_sums and not only_sums:
            return True
        texts = {name: self._table.arrow[name][index].as_py() for name in self._table.columns}
        columns = [name for name, text in texts.items() if re.search(r"\d", text)]
        columns = [name for name in columns if name in self._answers] or columns  # row numbers add up by chance
        # Each block is its first row, and the rows to skip.
        blocks = [(totals[-1] + 1, []), (0, totals)] if totals else [(0, [])]
        for (start, skipped), column, decimal_mark in product(blocks, columns, ".,"):
            numbers, sums = self._running_sums(column, decimal_mark)
            total = sums[index] - sums[start] - np.nansum(numbers[skipped])
            count = index - start - len(skipped)
            decimals = len(texts[column].partition(decimal_mark)[2].strip(" %$€£"))
            rounding = 0.5 * 10.0**-decimals if decimals else 1e-6
            figures = [total] if only_sums else [total, count, total / max(count, 1)]
            if count >= min_rows and any(abs(figure - numbers[index]) <= rounding for figure in figures):
                return True
        return False

    def _sum_column(self, column: str, decimal_mark: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a column's numbers, with NaN for other cells, and for each row the sum of the numbers above it."""
        grouping = "," if decimal_mark == "." else "."
        texts = pc.replace_substring_regex(self._table.arrow[column], rf"[\s\xa0'%$€£{grouping}]", "")
        texts = pc.replace_substring(texts, decimal_mark, ".")
        is_number = pa.array(full_matches(texts, r"-?\d{1,30}(?:\.\d+)?"))
        numbers = pc.if_else(is_number, texts, None).cast(pa.float64()).to_numpy()
        return numbers, np.append(0, np.nancumsum(numbers))
