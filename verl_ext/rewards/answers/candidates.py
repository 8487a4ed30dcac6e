"""Finds the numbers and formulas in a short piece of prose, and joins those that are listed together.

A *hedge* offers alternatives, as in "41 or 42". It is kept whole, so that it cannot pass for either of them.
"""

import re
from typing import NamedTuple

from verl_ext.rewards.answers.context import is_negated, words_after, words_before
from verl_ext.rewards.answers.notation import GROUPED, MINUS, SUPERSCRIPT, plain
from verl_ext.rewards.answers.number_words import NUMBER_IN_WORDS, OPERATORS, POWERS, PRECISION
from verl_ext.rewards.answers.quantities import read_quantity
from verl_ext.rewards.answers.truth import Truth

_NUMBER = rf"(?:(?:{GROUPED}(?:\.\d+)?|\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]?\d+)?)"
_BRACED = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_FACTOR = rf"(?:\\[dt]?frac{_BRACED}{_BRACED}|\\sqrt{_BRACED}|√\d+|sqrt\(\d+\)|\\pi\b|[π¼-¾⅐-⅞])"
_POWER = rf"(?:\^{_BRACED}|{SUPERSCRIPT})"
_FACTORIAL = r"(?:!(?= ?[-+*/×÷=] ?[\d(]))"
_DIGITS = rf"(?:{_NUMBER}(?: \d+/\d+| (?=[¼-¾⅐-⅞]))?{_FACTOR}*|{_FACTOR}+)"
_TERM = rf"(?>[-{MINUS}]?(?:\\?[$€£¥₹][-{MINUS}]?)?{_DIGITS}{_POWER}?{_FACTORIAL}?)"
_IN_WORDS = "|".join(word for word in OPERATORS if word != "over")
_OPERATOR = rf"(?: ?(?:[-+*/^×÷·±{MINUS}]|\+/-|\\times|\\cdot|\\pm|x(?= ?\d)) ?|:| (?:{_IN_WORDS}) )"
_SUM = rf"{_TERM}(?:{_OPERATOR}{_TERM})*"
_OPERAND = rf"(?:{_TERM}|\({_SUM}\))"
_TUPLE = rf"[(\[]{_SUM}(?:, ?{_SUM})+[)\]]"
_DELIMITED = r"\$\$(?s:.{1,1000}?)\$\$|\\\[(?s:.{1,1000}?)\\\]|\\\(.{1,1000}?\\\)"
# A dollar sign is money, unless a second one closes it with no prose between them and no amount after it.
_DOLLARS = r"(?<![\\\w])\$(?>\\[A-Za-z]+(?:\{[^{}$\n]*\})?|\\.|(?!\s[A-Za-z]{3,}\s)[^$\n\\]){1,400}\$(?!\.?\d)"
MATH = rf"(?P<math>{_DELIMITED}|{_DOLLARS}|\\[a-z]+ \()"  # inside it, brackets and "!" are not punctuation
_STANDS_ALONE = r"(?<![A-Za-z\d_^.\\{/(\[#+-])(?<![Ss]tep )(?<!\d[:,])"
VALUE = re.compile(rf"{_DELIMITED}|{_DOLLARS}|{_STANDS_ALONE}(?:{_TUPLE}|{_OPERAND}(?:{_OPERATOR}{_OPERAND})+|{_TERM})")
"""A number, a tuple or an arithmetic expression in prose, or anything between math delimiters."""
SCALE_AFTER = re.compile(rf"(?:\$|\\[),]|\*\*| ){{0,3}}(\\?%|(?:per ?cent|pct|{'|'.join(POWERS)})\b)")

HEDGE = re.compile(r"(?i:\b(?:or|alternatively|maybe|perhaps|possibly)\b(?! rather))")
LIST_GAP = r"(?:[\s,;*${}]|\\[()\[\] ,;]|\\q?quad|\\text|\band\b)*+"
"""What may stand between two members of a list."""
HEDGE_GAP = (
    rf"{LIST_GAP}[.?(]?{LIST_GAP}{HEDGE.pattern}(?:{LIST_GAP}(?:{HEDGE.pattern}|it|'s|is|could|might|be))*+{LIST_GAP}"
)
"""What may stand between the two alternatives of a hedge."""
MAX_NEIGHBOURS = 100
NAME = r"(?:\b\w{1,3} ?= ?)?"
"""An optional label before a value, such as `x = `."""


class Candidate(NamedTuple):
    """A value that may be the answer, and its position in the text."""

    start: int
    end: int
    text: str

    @classmethod
    def at(cls, text: str, start: int, end: int, content: str) -> "Candidate":
        """Make the candidate at `text[start:end]`, extended over a following scale such as `%` or `million`."""
        scale = SCALE_AFTER.match(text, end)
        return cls(start, scale.end(), f"{content} {scale[1]}") if scale else cls(start, end, content.strip())


def find_values(text: str, truth: Truth) -> list[Candidate]:
    """Return the numbers and formulas in prose.

    Variable names (`$x$`), totals (`out of 9`) and values that the text negates (`it is not 5`) are left out.
    """
    values: list[Candidate] = []
    for value in VALUE.finditer(text):
        found = Candidate.at(text, *value.span(), value[0])
        is_name = truth.is_number and re.fullmatch(r"\W*[A-Za-z]{1,4}(?:\(\w\))?\W*", value[0])
        is_total = not truth.is_fraction and re.search(r"\d out of $", text[max(0, found.start - 10) : found.start])
        if is_negated(text, found.start):
            values = [earlier for earlier in values if earlier.text != found.text]
        elif not (is_name or is_total):
            values.append(found)
    return values


def find_spelled_values(text: str) -> list[Candidate]:
    """Return the numbers that are written in words, except the pronoun in `this one` or `one of them`."""
    return [
        Candidate.at(text, *value.span(), value[0])
        for value in NUMBER_IN_WORDS.finditer(text)
        if not is_negated(text, value.start())
        and (
            value[0].lower() != "one"
            or re.search(r"(?:^|\b(?:is|only|negative|minus) )\W*one\b(?! of)", text[: value.end() + 3].lower())
        )
    ]


def with_neighbours(text: str, values: list[Candidate], chosen: int, truth: Truth) -> str:
    """Return `values[chosen]` joined with the values that are listed with it, each with its modifying words."""
    first = last = chosen
    connectives = {}
    while first and (connective := find_connective(text, values[first - 1], values[first], truth)):
        first -= 1
        connectives[first] = connective
    while last + 1 < len(values) and (connective := find_connective(text, values[last], values[last + 1], truth)):
        connectives[last] = connective
        last += 1
    if last - first > MAX_NEIGHBOURS:
        return text[values[first].start : values[last].end]
    answer = ""
    for index in range(first, last + 1):
        value = values[index]
        before = words_before(text, value.start, values[index - 1].end if index > first else 0)
        if "=" in truth.text and (name := re.search(r"\b[A-Za-z] ?= ?$", text[max(0, value.start - 6) : value.start])):
            before = name[0]
        after = words_after(text, value.end, values[index + 1].start if index < last else None)
        after = "" if connectives.get(index) == " out of " else after
        factorial = "!" * (truth.has_factorial and text.startswith("!", value.end))
        answer += f"{before}{plain(value.text)}{factorial}{after}{connectives.get(index, '')}"
    return answer


def _dimension(text: str, value: Candidate) -> tuple[str | None, int]:
    """Return what the unit after a value measures, such as time, and the length of the unit's text."""
    unit = re.match(r" ?[A-Za-z]+\.?|[°']+", text[value.end : value.end + 20])
    quantity = read_quantity(f"1{unit[0]}") if unit else None
    return (quantity.dimension, unit.end()) if unit and quantity else (None, 0)


def find_connective(text: str, left: Candidate, right: Candidate, truth: Truth) -> str | None:
    """Return the connective that makes two neighbouring values one answer, or None if they are unrelated.

    It is " or " in a hedge, ", " in a list, " to " in a range and " out of " in a fraction.
    """
    gap = text[left.end : right.start]
    dimension, length = _dimension(text, left)
    if dimension and re.fullmatch(r",? ?(?:and )?", gap[length:]) and dimension == _dimension(text, right)[0]:
        return ", "  # as in "2 hours 30 minutes"
    lead, following = text[max(0, left.start - 10) : left.start], text[right.end : right.end + 20]
    if gap == " to " and not re.search(r"(?i)\b(?:from|add|adding|of|by) $", lead):
        return None if re.match(f" {PRECISION}", following) else " to "
    if gap == " and " and lead.lower().endswith("between "):
        return " to "
    if gap in (" out of ", " in ") and truth.is_fraction and (left.text + right.text).isdigit():
        return " out of "
    word_after = re.match(r" (?!or\b|and\b)[^\s,.;]+", text[right.end : right.end + 40])
    if word_after and gap.startswith(word_after[0]):
        gap, word_after = gap.removeprefix(word_after[0]), None  # as in "41 cats or 42 cats"
    if truth.parts > 1 and re.fullmatch(LIST_GAP + NAME, gap):
        return ", "
    # The second value has a noun of its own, so it is about something else: "90 minutes, or 1.5 hours", "In 2020, 42
    # people came".
    if word_after:
        return " or " if gap.strip() in ("or", "≈") else None
    if re.fullmatch(rf"(?: [a-z]+)??{HEDGE_GAP}{NAME}| ?≈ ?", gap):
        return " or "
    return ", " if re.fullmatch(LIST_GAP, gap) and re.search("[,;]|and", gap) and "\n" not in gap else None
