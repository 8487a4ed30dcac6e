"""Finds the values in a bounded piece of prose, and joins those that are listed together."""

import re
from typing import NamedTuple

from verl_ext.rewards.answers.context import is_denied, words_after, words_before
from verl_ext.rewards.answers.notation import GROUPED, MINUS, SUPERSCRIPT, plain
from verl_ext.rewards.answers.number_words import OPERATORS, POWERS, PRECISION, SPELLED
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
# A dollar sign is money, unless a second one follows with no prose between them and no amount after it.
_DOLLARS = r"(?<![\\\w])\$(?>\\[A-Za-z]+(?:\{[^{}$\n]*\})?|\\.|(?!\s[A-Za-z]{3,}\s)[^$\n\\]){1,400}\$(?!\.?\d)"
MATH = rf"(?P<math>{_DELIMITED}|{_DOLLARS}|\\[a-z]+ \()"  # in which brackets and "!" are not punctuation
_STANDS_ALONE = r"(?<![A-Za-z\d_^.\\{/(\[#+-])(?<![Ss]tep )(?<!\d[:,])"
VALUE = re.compile(rf"{_DELIMITED}|{_DOLLARS}|{_STANDS_ALONE}(?:{_TUPLE}|{_OPERAND}(?:{_OPERATOR}{_OPERAND})+|{_TERM})")
SCALE_AFTER = re.compile(rf"(?:\$|\\[),]|\*\*| ){{0,3}}(\\?%|(?:per ?cent|pct|{'|'.join(POWERS)})\b)")

HEDGE = re.compile(r"(?i:\b(?:or|alternatively|maybe|perhaps|possibly)\b(?! rather))")
LIST_GAP = r"(?:[\s,;*${}]|\\[()\[\] ,;]|\\q?quad|\\text|\band\b)*+"
HEDGE_GAP = (
    rf"{LIST_GAP}[.?(]?{LIST_GAP}{HEDGE.pattern}(?:{LIST_GAP}(?:{HEDGE.pattern}|it|'s|is|could|might|be))*+{LIST_GAP}"
)
MOST_NEIGHBOURS = 100
NAME = r"(?:\b\w{1,3} ?= ?)?"


class Found(NamedTuple):
    """A value, and where it stands in a text."""

    start: int
    end: int
    text: str

    @classmethod
    def at(cls, text: str, start: int, end: int, content: str) -> "Found":
        """Takes in a `%` or `million` that follows."""
        scale = SCALE_AFTER.match(text, end)
        return cls(start, scale.end(), f"{content} {scale[1]}") if scale else cls(start, end, content.strip())


def find_values(text: str, truth: Truth) -> list[Found]:
    """The numbers and formulas in prose, but for names (`$x$`), totals (`out of 9`) and any that it goes on to deny."""
    values: list[Found] = []
    for value in VALUE.finditer(text):
        found = Found.at(text, *value.span(), value[0])
        is_name = truth.is_number and re.fullmatch(r"\W*[A-Za-z]{1,4}(?:\(\w\))?\W*", value[0])
        is_total = not truth.is_fraction and re.search(r"\d out of $", text[max(0, found.start - 10) : found.start])
        if is_denied(text, found.start):
            values = [earlier for earlier in values if earlier.text != found.text]
        elif not (is_name or is_total):
            values.append(found)
    return values


def find_spelled_values(text: str) -> list[Found]:
    """The numbers in words, but for the pronoun: `this one`, `one of them`."""
    return [
        Found.at(text, *value.span(), value[0])
        for value in SPELLED.finditer(text)
        if not is_denied(text, value.start())
        and (
            value[0].lower() != "one"
            or re.search(r"(?:^|\b(?:is|only|negative|minus) )\W*one\b(?! of)", text[: value.end() + 3].lower())
        )
    ]


def with_neighbours(text: str, values: list[Found], chosen: int, truth: Truth) -> str:
    """The chosen value and those that are listed with it, each with the words that belong to it."""
    first = last = chosen
    joints = {}
    while first and (joint := find_joint(text, values[first - 1], values[first], truth)):
        first -= 1
        joints[first] = joint
    while last + 1 < len(values) and (joint := find_joint(text, values[last], values[last + 1], truth)):
        joints[last] = joint
        last += 1
    if last - first > MOST_NEIGHBOURS:
        return text[values[first].start : values[last].end]
    answer = ""
    for index in range(first, last + 1):
        value = values[index]
        before = words_before(text, value.start, values[index - 1].end if index > first else 0)
        if "=" in truth.text and (name := re.search(r"\b[A-Za-z] ?= ?$", text[max(0, value.start - 6) : value.start])):
            before = name[0]
        after = words_after(text, value.end, values[index + 1].start if index < last else None)
        after = "" if joints.get(index) == " out of " else after
        factorial = "!" * (truth.has_factorial and text.startswith("!", value.end))
        answer += f"{before}{plain(value.text)}{factorial}{after}{joints.get(index, '')}"
    return answer


def _dimension(text: str, value: Found) -> tuple[str | None, int]:
    """What the unit after a value measures, and the length of that unit."""
    unit = re.match(r" ?[A-Za-z]+\.?|[°']+", text[value.end : value.end + 20])
    quantity = read_quantity(f"1{unit[0]}") if unit else None
    return (quantity.dimension, unit.end()) if unit and quantity else (None, 0)


def find_joint(text: str, left: Found, right: Found, truth: Truth) -> str | None:
    """What makes two neighbouring values one answer: " or " in a hedge, ", " in a list, or nothing."""
    gap = text[left.end : right.start]
    dimension, length = _dimension(text, left)
    if dimension and re.fullmatch(r",? ?(?:and )?", gap[length:]) and dimension == _dimension(text, right)[0]:
        return ", "  # 2 hours 30 minutes
    lead, following = text[max(0, left.start - 10) : left.start], text[right.end : right.end + 20]
    if gap == " to " and not re.search(r"(?i)\b(?:from|add|adding|of|by) $", lead):
        return None if re.match(f" {PRECISION}", following) else " to "
    if gap == " and " and lead.lower().endswith("between "):
        return " to "
    if gap in (" out of ", " in ") and truth.is_fraction and (left.text + right.text).isdigit():
        return " out of "
    word_after = re.match(r" (?!or\b|and\b)[^\s,.;]+", text[right.end : right.end + 40])
    if word_after and gap.startswith(word_after[0]):
        gap, word_after = gap.removeprefix(word_after[0]), None  # 41 cats or 42 cats
    if truth.parts > 1 and re.fullmatch(LIST_GAP + NAME, gap):
        return ", "
    if word_after:  # these go on to something else: "90 minutes, or 1.5 hours", "In 2020, 42 people came"
        return " or " if gap.strip() in ("or", "≈") else None
    if re.fullmatch(rf"(?: [a-z]+)??{HEDGE_GAP}{NAME}| ?≈ ?", gap):
        return " or "
    return ", " if re.fullmatch(LIST_GAP, gap) and re.search("[,;]|and", gap) and "\n" not in gap else None
