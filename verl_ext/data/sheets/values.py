"""Refuses what a spreadsheet program puts in the place of a value: an error, a date, or a reformatted number."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from verl_ext.core.errors import UserError
from verl_ext.data.table import Table, full_matches

ERROR = (
    r"#[¡¿]?\p{Lu}[\p{Lu}/0._ ]{1,14}[!?]|#(?:N/[ABD]|NV|Н/Д|GETTING_DATA|NAME)"
    r"|(?:Err|Fehler|Erreur) ?: ?[57]\d\d|#{3,}"
)
"""Error values of Excel, LibreOffice and Google Sheets in several languages. #### means a column was too narrow."""

_MONTH = (
    "(?i:jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec|mrz|mär|mai|okt|dez|janv|févr|mars|avr|juin|juil|août|déc"
    "|ene|abr|ago|dic|fev|gen|mag|giu|lug|ott|mrt|mei)"
)
_SHORT_DATE = rf"\d\d?(?:[-/]|\. ?){_MONTH}\.?(?:-\d{{2,4}})?|{_MONTH}\.?-\d{{1,4}}|\d\d?月\d\d?日"
"""Such as `2-Jan`, `2. Jan.` or `Mar-04`."""
_CLOCK = r"(?:\d+ days?, )?\d{1,4}(?::\d\d){1,2}(?:\.\d+)?(?: ?[AP]M)?|PT\d+H\d+M[\d.]+S"
"""Such as `3:04`, `3:04:00 PM`, `1 day, 3:04:00` or `PT3H4M0S`."""
_FULL_DATE = (
    rf"(?:\d{{4}}[-/]\d\d?[-/]\d\d?|\d\d?/\d\d?/(?:\d\d){{1,2}}|\d\d?[-.]\d\d?[-.]\d{{4}})(?:[ T](?:{_CLOCK}))?"
)
"""Such as `2024-01-02`, `1/2/24` or `2.1.2024 3:04`."""
_DATE_IN_WORDS = rf"(?:\d\d?\w* )?{_MONTH}\w*\.?(?: \d+\w*,?){{0,2}}"
"""Such as `2nd January 2024` or `March 4, 2024`."""
_NUMBER = r"-?[\d.,]+(?:[/:]\d+)?%?"
_PADDED = re.compile(r"(?:^|:)0\d|^PT|day")
"""Shows that a spreadsheet has rewritten a time: 3:4 becomes 3:04, while a ratio such as 3:10 stays as typed."""

_ASKS_FOR_DATE = re.compile(
    r"\bwhen (?:is|was|are|were|did|does|do|will)\b|\b(?:what|which) (?:day|month)\b|\bdates?\b|birthday", re.IGNORECASE
)
_ASKS_FOR_TIME = re.compile(r"\b(?:when|time|clock|hours?|minutes?)\b|\d ?[ap]\.?m\b|\d:\d\d", re.IGNORECASE)
_OF_CALENDARS = re.compile(r"\b(?:day|week|month|year|date|time|hour|minute|tomorrow|yesterday)s?\b", re.IGNORECASE)
_OF_FRACTIONS = re.compile(
    r"(?<![\d/])\d+ ?/ ?\d+(?![\d/])|\\d?frac|\b(?:fraction|ratios?\b|odds|probability|simplif|reduce|divide)",
    re.IGNORECASE,
)
_MAY_BE_OF_FRACTIONS = r"(?is:.*(?:/|frac|ratio|odds|probability|simplif|reduce|divide).*)"
"""A looser `_OF_FRACTIONS` for Arrow, whose patterns have no lookaround."""
_DATE_COLUMN_SHARE = 0.8
"""The share of dates and times from which a column is taken to be about them."""

_SCIENTIFIC = r"-?\d(?:[.,]\d+)?E\+0*(?:1[1-9]|[2-9]\d|[1-3]\d\d)"
"""Such as `1.23457E+15`, with an exponent of 11 or more."""
_SHOWN_DIGITS = 6
"""How many digits Excel shows of a whole number that has 12 or more."""

_DECIMAL_COMMA = r"-?(?:\d+,\d\d?|0,\d+)"
"""A number whose comma cannot separate thousands, such as `1,5` or `0,125`."""
_DECIMAL_POINT = r"-?(?:\d*\.\d\d?|0\.\d+|\d+\.\d{4,})"
"""A number whose point cannot separate thousands, such as `1.5` or `0.125`."""
_THOUSANDS_POINTS = r"-?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?"
"""Such as `1.250` or `1.250.000,5`."""

_RETYPE = "Format the column as text, and type or import the value again."
_PROBLEMS = {
    "errors": "the spreadsheet error {}. Mend the cell in the spreadsheet, or remove the row.",
    "dates": f"the date or time {{}}, which is what a spreadsheet makes of 1/2 or 3:4. {_RETYPE}",
    "rounded": f"the rounded number {{}}, which is what a spreadsheet makes of a long whole number. {_RETYPE}",
    "separators": "the number {} among decimal commas, but its point would be read as a decimal point. "
    "Format the column without thousands separators.",
}


def check_values(table: Table, columns: list[str], inputs: list[str], allowed: Collection[str]) -> Table:
    """Refuse corrupted values in `columns`, unless their kind is `allowed`. `inputs` are the question's columns."""
    for column in columns:
        if "errors" in allowed:
            table = _with_errors_as_text(table, column)
        elif formulas := table.suspects(column, "formula"):
            line, formula = min(formulas.items())
            raise UserError(
                f"{table.name}, row {line}: '{column}' holds the formula {formula:.80} without its result. "
                "Open the file in a spreadsheet program, recalculate and save it, or write values in place of formulas."
            )
        searches = {
            "errors": _errors(table, column),
            "dates": _dates(table, column, inputs),
            "rounded": _rounded(table, column),
            "separators": _thousands_points(table, column),
        }
        for kind, search in searches.items():
            if kind not in allowed and (found := sorted(search)):
                line, value = found[0]
                others = f" {len(found) - 1} more row(s) are like it." if found[1:] else ""
                raise UserError(
                    f"{table.name}, {table.unit} {line}: '{column}' holds {_PROBLEMS[kind].format(f'{value:.80}')}"
                    f"{others} If such values are meant, set {allow_override(kind, allowed)}."
                )
    return table


def allow_override(kind: str, allowed: Collection[str]) -> str:
    """Return the command-line override that also allows this kind of value."""
    return f"'data.allow_values=[{','.join([*allowed, kind])}]'"


def _cells(table: Table, column: str, pattern: str) -> Iterator[tuple[int, str]]:
    """Yield the line and the text of each cell that matches the pattern as a whole."""
    for index in np.flatnonzero(full_matches(table.arrow[column], pattern)).tolist():
        yield table.line(index), table.arrow[column][index].as_py().strip()


def _share(table: Table, column: str, pattern: str, among: np.ndarray | bool = True) -> float:
    """Return the share of a column's filled cells that match the pattern, `among` the given rows."""
    cells = table.arrow[column]
    return (full_matches(cells, pattern) & among).sum() / max((~full_matches(cells, "") & among).sum(), 1)


def _errors(table: Table, column: str) -> Iterator[tuple[int, str]]:
    yield from table.suspects(column, "error").items()
    yield from _cells(table, column, ERROR)


def _with_errors_as_text(table: Table, column: str) -> Table:
    if not (errors := table.suspects(column, "error")):
        return table
    texts = [errors.get(table.line(index), text) for index, text in enumerate(table.arrow[column].to_pylist())]
    position = table.columns.index(column)
    return replace(table, arrow=table.arrow.set_column(position, column, pa.array(texts, pa.large_string())))


def _dates(table: Table, column: str, inputs: list[str]) -> Iterator[tuple[int, str]]:
    """Yield the dates and times that were probably typed as something else, such as a fraction.

    A date counts as intended if its question asks for one, or if the column is mostly dates and the question is not
    about fractions.
    """
    cells, any_date = table.arrow[column], f"{_SHORT_DATE}|{_CLOCK}|{_FULL_DATE}"
    if not (is_date := full_matches(cells, any_date)).any():
        return
    is_date_column = len(table) > 1 and _share(table, column, f"{any_date}|{_DATE_IN_WORDS}") >= _DATE_COLUMN_SHARE
    is_among_numbers = _share(table, column, _NUMBER, among=~is_date) > 0.5
    date_cells = table.suspects(column, "date")
    questions = [table.arrow[name] for name in inputs if name != column]
    is_suspect = is_date
    if is_date_column:  # only a question about fractions can make a date suspect, so Python is spared the other rows
        mentions_fractions = np.zeros(len(table), bool)
        for texts in questions:
            mentions_fractions |= full_matches(texts, _MAY_BE_OF_FRACTIONS)
        is_suspect = is_date & mentions_fractions
    for index in np.flatnonzero(is_suspect).tolist():
        line, text = table.line(index), cells[index].as_py().strip()
        question = "\n".join(texts[index].as_py() for texts in questions)
        is_of_fractions = _OF_FRACTIONS.search(question)
        is_clock = re.fullmatch(_CLOCK, text)
        if is_clock and not _PADDED.search(text):
            is_meant = True
        elif is_date_column:
            is_meant = not is_of_fractions or bool(_OF_CALENDARS.search(question) or _ASKS_FOR_DATE.search(question))
        elif is_clock:
            is_meant = not is_of_fractions and bool(_ASKS_FOR_TIME.search(question))
        else:  # people type full dates too, so in a column of words a full date is no sign of a spreadsheet
            is_typed = re.fullmatch(_FULL_DATE, text) and line not in date_cells
            is_meant = bool(_ASKS_FOR_DATE.search(question) or (is_typed and not (is_of_fractions or is_among_numbers)))
        if not is_meant:
            yield line, text


def _rounded(table: Table, column: str) -> Iterator[tuple[int, str]]:
    """Yield the numbers that a spreadsheet has probably rounded, such as `1.23457E+15`."""
    yield from table.suspects(column, "rounded").items()
    if not (found := list(_cells(table, column, _SCIENTIFIC))):
        return
    others = ~full_matches(table.arrow[column], _SCIENTIFIC)
    is_among_integers = _share(table, column, r"-?\d+", among=others) > 0.5
    for line, text in found:
        mantissa, _, exponent = text.partition("E+")
        digits = sum(map(str.isdigit, mantissa))
        if digits <= int(exponent) and (digits >= _SHOWN_DIGITS or is_among_integers):
            yield line, text


def _thousands_points(table: Table, column: str) -> Iterator[tuple[int, str]]:
    """Yield numbers such as `1.250` in a column with decimal commas, where the point separates thousands."""
    found = list(_cells(table, column, _THOUSANDS_POINTS))
    if found and _share(table, column, _DECIMAL_COMMA) and not _share(table, column, _DECIMAL_POINT):
        yield from found
