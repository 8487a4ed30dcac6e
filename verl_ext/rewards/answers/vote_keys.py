"""Computes the key under which an answer votes in maj@k, so that equal answers in different forms vote together.

The key is made by the scorer, because it needs sympy, which the driver must not run.
"""

import re

from verl_ext.core.votes import exact_number, vote_key
from verl_ext.rewards.answers.choices import read_choice
from verl_ext.rewards.answers.equivalence import equivalent_forms, normalise_words
from verl_ext.rewards.answers.formulas import fingerprint
from verl_ext.rewards.answers.literals import read_clock
from verl_ext.rewards.answers.notation import MAX_ANSWER_CHARS, plain, without_spaces
from verl_ext.rewards.answers.parts import bracketed, members, sides
from verl_ext.rewards.answers.quantities import Quantity, read_quantity
from verl_ext.rewards.answers.truth import Truth, as_math
from verl_ext.rewards.answers.values import OPTIONAL_SCALES, scaled

MAX_MEMBERS = 8
"""The members of a list are evaluated only up to this length. A longer list votes by its text."""


def key_of(answer: str, truth: Truth, right: bool) -> str:
    """Return an answer's vote key. All right answers share the truth's key, and no wrong answer has it."""
    expected = _key(truth.text, truth)
    if right:
        return expected
    key = _key(answer, truth)
    return f"{key} (wrong)" if vote_key(key) == vote_key(expected) else key


def _key(answer: str, truth: Truth) -> str:
    """Return a normal form of the answer. The truth supplies the scale, unit and labels that go without saying."""
    answer = plain(answer[:MAX_ANSWER_CHARS])
    if truth.is_choice and (letter := read_choice(answer)):
        return letter
    if truth.is_choice or truth.is_words:
        return normalise_words(answer) or answer
    wanted = read_quantity(sides(as_math(truth.text))[-1]) or Quantity("")
    return _list_key(members(equivalent_forms(as_math(answer), truth)[0]), wanted, ordered=False) or answer


def _list_key(texts: list[str], wanted: Quantity, ordered: bool) -> str:
    if len(texts) > MAX_MEMBERS:
        return ",".join(map(without_spaces, texts))
    keys = [_member_key(text, wanted) for text in texts]
    return "; ".join(keys if ordered else sorted(keys))


def _member_key(text: str, wanted: Quantity) -> str:
    *names, value = sides(text)
    if names and not re.fullmatch(r"[A-Za-z]\w*|[^A-Za-z]*", names[0]):  # an equation, unlike "x = 5"
        return fingerprint(text)
    # The count of brackets bounds the recursion.
    if (group := bracketed(value)) and len(re.findall(r"[(\[{]", value)) < 4 * MAX_MEMBERS:
        return f"{group.brackets} {_list_key(group.members, wanted, ordered=not group.is_set)}"
    if re.search(r"\d--\d", value):  # a range, which sympy would evaluate as a sum
        return without_spaces(value)
    if not (quantity := read_quantity(value)):
        return normalise_words(value)
    if (":" in value or quantity.labels & {"am", "pm"}) and (time := read_clock(quantity.value, quantity.labels)):
        return str(time)
    number = exact_number(quantity.value)
    key = fingerprint(scaled(quantity)) if number is None else str(number * quantity.scale)
    if number is not None and quantity.scale == 1 and wanted.scale in OPTIONAL_SCALES and number > 1:
        key = str(number * wanted.scale)  # if the truth is 40%, a bare 50 means 50%
    # A unit or a label enters the key only where the truth has a different one.
    unit = sorted(quantity.unit) if wanted.unit and quantity.unit != wanted.unit else []
    labels = sorted(quantity.labels - wanted.labels) if wanted.labels else []
    return " ".join(map(str, [vote_key(key), *unit, *labels]))
