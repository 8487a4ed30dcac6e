"""Reads answers that look like arithmetic but are not: times, dates, numerals in a base, ranges and identifiers."""

import re

_MONTHS = "january february march april may june july august september october november december"
MONTHS = {spelling: number for number, name in enumerate(_MONTHS.split(), 1) for spelling in (name, name[:3])}
MONTHS["sept"] = 9
_MONTH = rf"(?a:{'|'.join(MONTHS)})\b\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?\b"
DATE = re.compile(
    rf"(?i)(?<![\w/.-])(?:(?:{_MONTH} (?:the )?{_DAY}|{_DAY} (?:of )?{_MONTH}|{_MONTH}(?=,? \d{{4}}))(?:,? \d{{4}})?"
    r"|\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d{4}|(?<=/\d\d/)\d\d))(?![\w/-])"
)
"""A date such as "March 5th, 2024", "5 March", "March 2024", "2024-03-05" or "3/5/2024"."""
CLOCK = re.compile(r"([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?")
CHEMICAL = re.compile(
    r"(?=.*[A-Z].*[A-Z]|[A-Z][a-z]?\d|(?:Co|Cs|Hf|Ni|Pb|Po|Si|Sn)$)(?:[A-Z][a-z]?\d*|[(\[]|[)\]]\d*)+"
)
"""A chemical formula such as NaCl, O2 or Ca(OH)2, or an element such as Co that in capitals would be a compound."""
# A code such as "B12" or "3x4b", or a version such as "1.2.3", but not "log2" or "1e5"
_IDENTIFIER = r"(?!(?:sqrt|log|ln|sin|cos|tan|pi)\d)(?!\d+[eE]\d+$)\d*[A-Za-z]+\d[A-Za-z\d.]*|\d+(?:\.\d+){2,}"
_BASES = {"binary": 2, "octal": 8, "decimal": 10, "hex": 16, "hexadecimal": 16, "0b": 2, "0o": 8, "0x": 16}
BASE_IN_WORDS = r"\(?(?:in )?(?:base[- ](\d\d?)|(binary|octal|hex(?:adecimal)?))\)?"
"""A base after a numeral: "in base 2", "(hex)"."""


def read_date(text: str) -> tuple[int | None, ...] | None:
    """Return (year, month, day), with None for a missing part, or None if the text is not a date.

    In `3/5/2024` either number may be the month, so the result is None followed by the numbers as written.
    """
    text = re.sub(r"(?i)^(?:on |the )+|\^\{ ?|(?<=[a-z]) ?\}", "", text)  # on the 5^{th} of May -> 5th of May
    if not DATE.fullmatch(text):
        return None
    numbers = re.findall(r"\d+", text)
    if month := re.search(_MONTH, text.lower()):
        year = next((int(number) for number in numbers if len(number) == 4), None)
        day = next((int(number) for number in numbers if len(number) < 4), None)
        return year, MONTHS[month[0].rstrip(".")], day
    first, second, third = map(int, numbers)
    if len(numbers[0]) == 4:
        return first, second, third
    if max(first, second) > 12 or first == second:  # the order of day and month does not matter
        return third, min(first, second), max(first, second)
    return None, first, second, third


def read_clock(value: str, labels: frozenset[str]) -> tuple[int, int, int] | None:
    """Return a time of day as (hours since midnight, minutes, seconds). `labels` may hold "am" or "pm"."""
    if not (found := CLOCK.fullmatch(value if ":" in value else f"{value}:00")):
        return None
    hours, minutes, seconds = (int(field or 0) for field in found.groups())
    if {"am", "pm"} <= labels or ("am" in labels and hours > 12):
        return None
    if labels & {"am", "pm"}:
        hours = hours % 12 + (12 if "pm" in labels else 0)
    return hours, minutes, seconds


def normalise_base(text: str) -> str:
    """Rewrite a numeral in a base, such as `0b1010` or `1010 (base 2)`, as `1010_{2}`. Other text is unchanged."""
    if found := re.fullmatch(rf"(-?)\(?([\dA-Fa-f.]+) ?\)?(?:_\{{? ?\(?(\d+)\)? ?\}}?| {BASE_IN_WORDS})", text):
        sign, digits, base = found[1], found[2], int(found[3] or found[4] or _BASES[found[5]])
        if not re.search(r"\d", digits) and not (len(digits) > 1 and base > 10):
            return text  # this is a variable with an index, such as a_2
    elif found := re.fullmatch(r"(-?)(0[box])([\dA-Fa-f]+)", text):
        sign, digits, base = found[1], found[3], _BASES[found[2]]
    else:
        return text
    if base == 10:
        return sign + digits
    digits = digits.upper().lstrip("0") or "0"
    return f"{sign}{digits}_{{{base}}}"


def read_range(value: str) -> tuple[float, ...] | None:
    """Return the numbers of a range such as `5-10`, or of a telephone number.

    It is not read as a subtraction, which would have spaces and would not be left uncomputed in an answer.
    """
    is_range = re.fullmatch(r"\d+(?:\.\d+)?(?:--?\d+(?:\.\d+)?)+", value)
    return tuple(map(float, re.split("-+", value))) if is_range else None


def read_identifier(text: str) -> str | None:
    """Return a chemical formula, a code or a version number in normal form, such as `N2O` for `N_2O`, or else None.

    These must not be compared as formulas, in which the order of factors does not matter.
    """
    name = re.sub(r"_\{? ?(\d+) ?\}?| ", r"\1", text)  # without spaces, and with subscripts as plain digits
    is_phrase = re.search(r"\w \w{2}|\d \d", text) and "_" not in text
    is_variable = "_" in text and len(name) < 3
    if is_phrase or is_variable or normalise_base(text) != text:
        return None
    if CHEMICAL.fullmatch(name) and name[0].isalpha():
        return name
    return re.sub(r"^v(?=\d+\.)", "", text) if re.fullmatch(_IDENTIFIER, text) else None
