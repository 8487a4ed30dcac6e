"""Decides whether a final answer equals the truth. It does only if every part of both is accounted for.

`is_right` works from the outside in: lists and sets, then equations, then single quantities (`values.py`), and last
formulas (`formulas.py`). Throughout, `given` comes from the answer, and `gold` and `wanted` from the truth.
"""

import re
from collections.abc import Callable
from typing import Any

from verl_ext.rewards.answers.choices import read_choice
from verl_ext.rewards.answers.formulas import same_formula, same_region
from verl_ext.rewards.answers.literals import CHEMICAL, read_date, read_identifier
from verl_ext.rewards.answers.notation import MAX_ANSWER_CHARS, WORD, plain, without_spaces
from verl_ext.rewards.answers.number_words import NUMBER_IN_WORDS, words_to_digits
from verl_ext.rewards.answers.parts import INEQUALITY, SET_OPERATION, Bracketed, bracketed, members, sides, split
from verl_ext.rewards.answers.quantities import read_mixed_units, read_quantity
from verl_ext.rewards.answers.truth import Truth, as_math, is_words
from verl_ext.rewards.answers.values import is_rounding, same_quantity

CHOICE_LABEL = re.compile(r"^\(? ?([A-E]) ?\) ?(?=[-\d\\])")
"""An option's letter before its value, as in "(B) 42"."""


def is_right(answer: str, truth: Truth) -> bool:
    """Return whether an answer, as `final_answer` extracts it, means the same as the truth."""
    if len(answer) > MAX_ANSWER_CHARS + len(truth.text):
        return False
    answer, gold = plain(answer), plain(truth.text)
    if truth.is_choice and (letter := read_choice(answer)):
        return letter == read_choice(gold)
    if truth.is_words:
        words = normalise_words(answer)
        if words and words == normalise_words(gold):
            return _same_case(answer, gold)
        is_name = read_date(gold) or read_identifier(gold) or NUMBER_IN_WORDS.match(gold)
        if is_name or (is_words(answer) and not re.search(r"[=+^\\]", gold)):
            return False  # stop here: read as products of variables, "no" would equal "on"
    if without_spaces(answer) == without_spaces(gold):
        return bool(answer)
    option_letters = {label[1] for text in (answer, gold) if (label := CHOICE_LABEL.match(text))}
    if len(option_letters) > 1:
        return False
    answer, gold = (as_math(CHOICE_LABEL.sub("", text)) for text in (answer, gold))
    return any(_same(form, gold) for form in equivalent_forms(answer, truth))


def normalise_words(text: str) -> str:
    """Normalise a verbal answer, by dropping case, punctuation and a leading article."""
    if named := read_date(text) or read_identifier(text):
        return str(named).casefold()
    # The "A" of the blood group "A positive" is not an article.
    text = re.sub(r"^(?:the |an? (?!positive|negative))", "", words_to_digits(text).casefold())
    text = re.sub(r"(?<=[^\W\d]{2})-(?=[^\W\d]{2})", " ", text)  # a hyphen between two words
    # Keep numbers (with any inner punctuation), words, and symbols other than punctuation.
    return " ".join(re.findall(r"\d+(?:[.,:]\d+)*!?|\w+|[^\w\s.,;:!?'()\\{}]", text))


def _same_case(answer: str, truth: str) -> bool:
    """Return False for chemical formulas that differ in case, such as CO and Co. Elsewhere case is ignored."""
    names = [read_identifier(text) or "" for text in (answer, truth)]
    return names[0] == names[1] or not all(map(CHEMICAL.fullmatch, names))


def equivalent_forms(answer: str, truth: Truth) -> list[str]:
    """Return the forms of an answer, any of which may match the truth.

    `2/3 or 0.67` is one answer in two forms. `41 or 42` is a hedge: it stays one text, and matches neither number.
    """
    # After a name, as in "x ≈ 3", the sign only means "=".
    answer = re.sub(r"^([^\d=]{1,20}|[A-Za-z]_\{?\d\}? ?)\\approx", r"\1=", answer)
    if truth.parts == 1:  # read "2 and 1/2" as a mixed number, since no list is expected
        answer = re.sub(r"^(-?\d+) and (?:(\d+)/(\d+)|\\[dt]?frac\{(\d+)\}\{(\d+)\})", r"\1\\frac{\2\4}{\3\5}", answer)
    pair = split(answer, r",? or |\\approx")
    if len(pair) == 2 and truth.parts == 1 and not INEQUALITY.search(answer):
        first, second = (sides(form)[-1] for form in pair)
        is_approximation = r"\approx" in answer
        if is_rounding(first, second, is_approximation) or is_rounding(second, first, is_approximation):
            return pair
        # A poor approximation does not spoil the exact value before it.
        if is_approximation and not re.fullmatch(r"[-\d.]+", first):
            return pair[:1]
    return [answer]


def _same(answer: str, truth: str) -> bool:
    """Compare two normalised texts of any form. It recurses into the members of lists, tuples and sets."""
    if without_spaces(answer) == without_spaces(truth):
        return bool(answer)
    # If one is like "3.14" and the other like "3,14", the comma is a decimal comma.
    if "." in answer + truth and re.fullmatch(r"-?\d+[.,]\d+ -?\d+[.,]\d+", f"{answer} {truth}"):
        answer, truth = answer.replace(",", "."), truth.replace(",", ".")
    given, wanted = read_mixed_units(answer), read_mixed_units(truth)
    if given or wanted:
        return _in_order(given, wanted, same_quantity)
    if any(pattern.search(text) for pattern in (INEQUALITY, SET_OPERATION) for text in (answer, truth)):
        return _same_conditions(answer, truth)
    return _same_members(members(answer), members(truth))


def _same_conditions(answer: str, truth: str) -> bool:
    """Compare inequalities or set expressions: one by one, or else by the numbers that they cover."""
    given, wanted = members(answer), members(truth)
    are_joined_alike = not (" and " in answer + truth and " or " in answer + truth)
    return (len(wanted) > 1 and are_joined_alike and _in_any_order(given, wanted)) or same_region(answer, truth)


def _same_members(given: list[str], wanted: list[str]) -> bool:
    """Compare two lists, either of which may have just one member."""
    if len(given) == len(wanted) == 1 and not all(map(_assignments, given + wanted)):
        return _same_equation(given[0], wanted[0])
    given, is_answer_ordered = _unpacked(given)
    wanted, is_truth_ordered = _unpacked(wanted)
    # Against "x=1, y=2", bare values must come in the truth's order, or nothing would say which is which.
    # Indexed names, as in the roots "x_1=1, x_2=2", imply no order.
    names = {sides(member)[0] for member in wanted if "=" in member and "_" not in sides(member)[0]}
    needs_order = len(names) > 1 and not any("=" in member for member in given)
    # Capital letters out of alphabetical order, such as "C, A, B", are a ranking and not a set of options.
    is_ranking = all(re.fullmatch("[A-Z]", member) for member in wanted) and wanted != sorted(wanted)
    if is_answer_ordered or is_truth_ordered or needs_order or is_ranking:
        return _in_order(given, wanted, _same)
    return _in_any_order(given, wanted)


def _assignments(text: str) -> list[str]:
    """Split `(x, y) = (1, 2)` into `x=1` and `y=2`. Return an empty list for any other text."""
    groups = [bracketed(side) for side in sides(text)]
    if len(groups) != 2 or not groups[0] or not groups[1]:
        return []
    names, values = groups[0].members, groups[1].members
    if len(names) != len(values):
        return []
    return [f"{name}={value}" for name, value in zip(names, values, strict=True)]


def _unpacked(texts: list[str]) -> tuple[list[str], bool]:
    """Unwrap a lone tuple or set, to compare it with a bare list. Return its members and whether order matters."""
    if len(texts) == 1 and (assignments := _assignments(texts[0])):
        return assignments, False
    if len(texts) == 1 and (group := bracketed(sides(texts[0])[-1])):
        is_interval = len(group.members) == 2 and group.brackets in ("[]", "[)", "(]")
        return (texts if is_interval else group.members), not group.is_set
    return texts, False


def _same_equation(answer: str, truth: str) -> bool:
    """Compare two texts that may be equations. `x = 5` equals `5`, and `y = 2x` equals `2x - y = 0`."""
    given, wanted = sides(answer), sides(truth)
    if len(given) == len(wanted) == 1:
        return _same_element(answer, truth)
    if len(given) == 2 and re.fullmatch("[A-Za-z]", given[1]) and not re.search("[A-Za-z]", given[0]):  # as in "5 = x"
        given.reverse()
    if len(given) > 1 and all(re.fullmatch(r"-?[\d.]+", side) for side in given[-2:]) and not _same(*given[-2:]):
        return False  # a false equation, such as "41 = 42"
    if len(wanted) == 1 or (len(given) == 1 and _is_name(wanted[0])):
        return _same_element(given[-1], wanted[-1])
    if len(given) == 1:
        return False
    if without_spaces(given[0]) == without_spaces(wanted[0]) and _same_element(given[-1], wanted[-1]):
        return True
    return same_formula(f"{given[0]}={given[-1]}", f"{wanted[0]}={wanted[-1]}")


def _is_name(side: str) -> bool:
    """Return whether an equation's left side is only a label, such as `x_1`, `f(2)` or `AB:CD`, unlike `x + y`."""
    return not re.search(r"[-+^\d]", re.sub(r"_\{[^{}]*\}|_\w|(?<=[A-Za-z'])\([^()]*\)|\^\{-1\}", "", side))


def _same_element(answer: str, truth: str) -> bool:
    """Compare two texts that are neither lists nor equations: bracketed groups, quantities, words or formulas."""
    given, wanted = bracketed(answer), bracketed(truth)
    if given and wanted:
        return _same_bracketed(given, wanted)
    if given or wanted:  # a set of one member equals that member
        return _in_order(given.members if given else [answer], wanted.members if wanted else [truth], _same)
    left, right = read_quantity(answer), read_quantity(truth)
    if not left and not right:
        return normalise_words(answer) == normalise_words(truth)
    if not left or not right:
        return False
    if same_quantity(left, right):
        return True
    if (left.unit and right.unit) or WORD.search(f"{answer} {truth}"):
        return False
    # What looked like a unit may be a variable, as in `2m` against `m + m`. So compare the whole texts as formulas,
    # unless they are just the values that `same_quantity` has compared.
    return (answer, truth) != (left.value, right.value) and same_formula(answer, truth)


def _same_bracketed(given: Bracketed, wanted: Bracketed) -> bool:
    """Compare two tuples, intervals or sets. Bare braces, which LaTeX does not show, may be a set or a tuple."""
    if wanted.is_set:
        return given.is_set and _in_any_order(given.members, wanted.members)
    if given.brackets == r"\{\}":
        return False
    if len(wanted.members) == 2 and given.brackets not in (wanted.brackets, "{}"):  # [0, 1) is not [0, 1]
        return False
    return _in_order(given.members, wanted.members, _same)


def _in_order(given: list[Any], wanted: list[Any], same: Callable[[Any, Any], bool]) -> bool:
    return len(given) == len(wanted) and all(map(same, given, wanted))


def _in_any_order(given: list[str], wanted: list[str]) -> bool:
    """Compare two lists as multisets, so that `1, 1, 2` is not `1, 2, 2`."""
    if len(given) != len(wanted):
        return False
    unmatched = list(wanted)
    for member in given:
        match = member if member in unmatched else next((other for other in unmatched if _same(member, other)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return bool(given)
