"""Finds the numbers and formulas in a short piece of prose, and joins those that are listed together.

A *hedge* offers alternatives, as in "41 or 42". It is kept whole, so that it cannot pass for either of them.
"""

import re
from typing import NamedTuple

from verl_ext.rewards.answers.context import is_negated, words_after, words_before
from verl_ext.rewards.answers.notation import GROUPED, MINUS, SUPERSCRIPT, plain
from verl_ext.rewards.answers.number_words import NUMBER_IN_WORDS, OPERATORS, ROUNDING_WORD, SCALE_WORDS
from verl_ext.rewards.answers.quantities import read_quantity
from verl_ext.rewards.answers.truth import Truth

# 1,200.5 or 3,14 or .5 or 1e-9
_NUMBER = rf"(?:(?:{GROUPED}(?:\.\d+)?|\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]?\d+)?)"
# {...}, with at most one level of braces inside
_BRACED = r"\{(?:[^{}]|\{[^{}]*\})*\}"
# \frac{1}{2}, \sqrt{3}, √3, \pi, ½
_FACTOR = rf"(?:\\[dt]?frac{_BRACED}{_BRACED}|\\sqrt{_BRACED}|√\d+|sqrt\(\d+\)|\\pi\b|[π¼-¾⅐-⅞])"
_POWER = rf"(?:\^{_BRACED}|{SUPERSCRIPT})"
# "!" is a factorial only if arithmetic follows, as in 3! + 2
_FACTORIAL = r"(?:!(?= ?[-+*/×÷=] ?[\d(]))"
# 42, 2 1/2, 2\sqrt{3}, \pi
_MAGNITUDE = rf"(?:{_NUMBER}(?: \d+/\d+| (?=[¼-¾⅐-⅞]))?{_FACTOR}*|{_FACTOR}+)"
# -$5, 10^{3}
_TERM = rf"(?>[-{MINUS}]?(?:\\?[$€£¥₹][-{MINUS}]?)?{_MAGNITUDE}{_POWER}?{_FACTORIAL}?)"
_OPERATOR_WORD = "|".join(word for word in OPERATORS if word != "over")
_OPERATOR = rf"(?: ?(?:[-+*/^×÷·±{MINUS}]|\+/-|\\times|\\cdot|\\pm|x(?= ?\d)) ?|:| (?:{_OPERATOR_WORD}) )"
# 6 * 7 + 1, 3:4, 2 plus 3
_EXPRESSION = rf"{_TERM}(?:{_OPERATOR}{_TERM})*"
_OPERAND = rf"(?:{_TERM}|\({_EXPRESSION}\))"
_TUPLE = rf"[(\[]{_EXPRESSION}(?:, ?{_EXPRESSION})+[)\]]"
# $$...$$, \[...\] or \(...\)
_DELIMITED = r"\$\$(?s:.{1,1000}?)\$\$|\\\[(?s:.{1,1000}?)\\\]|\\\(.{1,1000}?\\\)"
# A dollar sign is money, unless a second one closes it with no prose between them and no amount after it.
_DOLLARS = r"(?<![\\\w])\$(?>\\[A-Za-z]+(?:\{[^{}$\n]*\})?|\\.|(?!\s[A-Za-z]{3,}\s)[^$\n\\]){1,400}\$(?!\.?\d)"
MATH = rf"(?P<math>{_DELIMITED}|{_DOLLARS}|\\[a-z]+ \()"
r"""Mathematics, within which brackets and "!" are not punctuation: a delimited formula, or the opening of `\sin (`."""
# Not within a word, an index or a longer number, and not the number of a step
_STANDS_ALONE = r"(?<![A-Za-z\d_^.\\{/(\[#+-])(?<![Ss]tep )(?<!\d[:,])"
VALUE = re.compile(rf"{_DELIMITED}|{_DOLLARS}|{_STANDS_ALONE}(?:{_TUPLE}|{_OPERAND}(?:{_OPERATOR}{_OPERAND})+|{_TERM})")
"""A number, a tuple or an arithmetic expression in prose, or anything between math delimiters."""
SCALE_AFTER = re.compile(rf"(?:\$|\\[),]|\*\*| ){{0,3}}(\\?%|(?:per ?cent|pct|{'|'.join(SCALE_WORDS)})\b)")
"""A scale after a value, such as "%" or "million", perhaps with a closing delimiter between them."""

HEDGE = re.compile(r"(?i:\b(?:or|alternatively|maybe|perhaps|possibly)\b(?! rather))")
LIST_GAP = r"(?:[\s,;*${}]|\\[()\[\] ,;]|\\q?quad|\\text|\band\b)*+"
"""What may stand between two members of a list: commas, "and", spacing and markup."""
HEDGE_GAP = (
    rf"{LIST_GAP}[.?(]?{LIST_GAP}{HEDGE.pattern}(?:{LIST_GAP}(?:{HEDGE.pattern}|it|'s|is|could|might|be))*+{LIST_GAP}"
)
"""What may stand between the two alternatives of a hedge: " or ", or ". Or maybe it is "."""
MAX_NEIGHBOURS = 100
"""A longer list of values is returned as it was written, without looking for each one's modifiers."""
VARIABLE_LABEL = r"(?:\b\w{1,3} ?= ?)?"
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


def find_number_words(text: str) -> list[Candidate]:
    """Return the numbers that are written in words, except the pronoun in `this one` or `one of them`."""
    return [
        Candidate.at(text, *value.span(), value[0])
        for value in NUMBER_IN_WORDS.finditer(text)
        if not is_negated(text, value.start()) and not _is_pronoun(text, value)
    ]


def _is_pronoun(text: str, value: re.Match[str]) -> bool:
    """Take "one" for a pronoun, unless it opens the text or follows a word such as "is", and "of" does not follow."""
    if value[0].lower() != "one":
        return False
    up_to_next_word = text[: value.end() + len(" of")].lower()
    return not re.search(r"(?:^|\b(?:is|only|negative|minus) )\W*one\b(?! of)", up_to_next_word)


def with_neighbours(text: str, values: list[Candidate], chosen: int, truth: Truth) -> str:
    """Return `values[chosen]` joined with the values that are listed with it, each with its modifying words."""
    first = last = chosen
    connectives = {}  # by the index of the value before each
    while first > 0 and (connective := find_connective(text, values[first - 1], values[first], truth)):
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
            before = name[0]  # the truth is an equation, so keep the "x = "
        after = words_after(text, value.end, values[index + 1].start if index < last else None)
        after = "" if connectives.get(index) == " out of " else after
        factorial = "!" if truth.has_factorial and text.startswith("!", value.end) else ""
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
    dimension, unit_length = _dimension(text, left)
    if dimension and re.fullmatch(r",? ?(?:and )?", gap[unit_length:]) and dimension == _dimension(text, right)[0]:
        return ", "  # as in "2 hours 30 minutes"
    lead = text[max(0, left.start - 10) : left.start]
    following = text[right.end : right.end + 20]
    # "5 to 10" is a range, but "add 5 to 10" and "3.14 to 2 decimal places" are not.
    if gap == " to " and not re.search(r"(?i)\b(?:from|add|adding|of|by) $", lead):
        return None if re.match(f" {ROUNDING_WORD}", following) else " to "
    if gap == " and " and lead.lower().endswith("between "):
        return " to "
    if gap in (" out of ", " in ") and truth.is_fraction and (left.text + right.text).isdigit():
        return " out of "
    word_after = re.match(r" (?!or\b|and\b)[^\s,.;]+", text[right.end : right.end + 40])
    if word_after and gap.startswith(word_after[0]):  # both have the same noun, as in "41 cats or 42 cats"
        gap = gap.removeprefix(word_after[0])
        word_after = None
    if truth.parts > 1 and re.fullmatch(LIST_GAP + VARIABLE_LABEL, gap):
        return ", "
    # The second value has a noun of its own, so it is about something else, unless a bare "or" joins the two.
    # Examples are "90 minutes, or 1.5 hours" and "In 2020, 42 people came".
    if word_after:
        return " or " if gap.strip() in ("or", "≈") else None
    if re.fullmatch(rf"(?: [a-z]+)??{HEDGE_GAP}{VARIABLE_LABEL}| ?≈ ?", gap):
        return " or "
    is_list_on_one_line = re.fullmatch(LIST_GAP, gap) and re.search("[,;]|and", gap) and "\n" not in gap
    return ", " if is_list_on_one_line else None
