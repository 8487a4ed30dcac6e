"""Compares two quantities, whose values, scales, units and labels must all agree."""

import re
from fractions import Fraction
from math import gcd

from verl_ext.core.votes import exact_number
from verl_ext.rewards.answers.formulas import same_formula
from verl_ext.rewards.answers.literals import CLOCK, read_clock, read_range
from verl_ext.rewards.answers.notation import without_spaces
from verl_ext.rewards.answers.parts import split
from verl_ext.rewards.answers.quantities import Quantity, read_quantity
from verl_ext.rewards.answers.units import same_unit

OPTIONAL_SCALES = {Fraction(1, 100), Fraction(1, 1000)}
"""Scales that one side may leave out, because the question often names them: "what percent". "Million" is not one."""
_HALVES_OF_A_DAY = frozenset({"am", "pm"})


def same_quantity(answer: Quantity, truth: Quantity) -> bool:
    """Return whether two quantities are equal, allowing for a unit or a label that one side leaves out."""
    if (is_same_time := _same_time(answer, truth)) is not None:
        return is_same_time
    counted_things = [side for side in (answer, truth) if side.scale == 1 and side.labels - side.signs]
    if not _same_kind(answer, truth) or (
        counted_things and min(answer.scale, truth.scale) < 1
    ):  # 25 pupils are not 25%
        return False
    if answer.scale == truth.scale:
        return _same_value(answer.value, truth.value)
    is_left_out = 1 in (answer.scale, truth.scale) and answer.scale * truth.scale in OPTIONAL_SCALES
    return (is_left_out and _same_value(answer.value, truth.value)) or _same_value(scaled(answer), scaled(truth))


def scaled(quantity: Quantity) -> str:
    """Return a formula for the value times its scale."""
    scale = quantity.scale
    return (
        quantity.value if scale == 1 else rf"({quantity.value})\cdot\frac{{{scale.numerator}}}{{{scale.denominator}}}"
    )


def _same_kind(answer: Quantity, truth: Quantity) -> bool:
    """Return whether units and labels are compatible. One side may leave some out, but what both state must agree."""
    if not truth.signs <= answer.signs or "bc" in answer.signs - truth.signs:
        return False
    if not (answer.labels <= truth.labels or truth.labels <= answer.labels):
        return False
    if answer.unit and truth.unit:
        return same_unit(answer.unit, truth.unit)
    with_unit, without = (answer, truth) if answer.unit else (truth, answer)
    if with_unit.unit and (without.labels - without.signs or without.scale < 1):  # 5 kg is not 5 apples, nor 5%
        return all(power < 0 for _, power in with_unit.unit)
    return True


def _same_time(answer: Quantity, truth: Quantity) -> bool | None:
    """Compare two times of day. Return None if the quantities are not times of day."""
    if not (answer.labels | truth.labels) & _HALVES_OF_A_DAY and ":" not in answer.value + truth.value:
        return None
    given, wanted = (read_clock(without_spaces(side.value), side.labels) for side in (answer, truth))
    if not given or not wanted or answer.scale != 1 or truth.scale != 1:
        return None
    if ":" not in truth.value and not truth.labels & _HALVES_OF_A_DAY and (truth.unit or given[1:] != (0, 0)):
        return None
    if answer.unit and truth.unit and not same_unit(answer.unit, truth.unit):
        return False
    zones = [side.labels - _HALVES_OF_A_DAY for side in (answer, truth)]
    is_as_written = (
        not truth.labels & _HALVES_OF_A_DAY and read_clock(without_spaces(answer.value), frozenset()) == wanted
    )
    return (given == wanted or is_as_written) and (zones[0] <= zones[1] or zones[1] <= zones[0])


def _same_value(answer: str, truth: str) -> bool:
    if without_spaces(answer) == without_spaces(truth):
        return True
    if ":" in answer + truth:
        return _same_ratio(answer, truth)
    if read_range(truth) or ((given := read_range(answer)) and (given[0] < given[1] or "--" in answer)):
        return read_range(answer) == read_range(truth)
    left, right = exact_number(answer), exact_number(truth)
    if left is not None and right is not None and (left == right or abs(left - right) > Fraction(1, 10**6)):
        return left == right
    return same_formula(answer, truth)


def _same_ratio(answer: str, truth: str) -> bool:
    """Compare values of which at least one has a colon: `2:4` equals `1:2` and `1/2`.

    A text that may be a time of day counts as a ratio only if it is in lowest terms, or is compared with another ratio.
    """
    given, wanted = (split(text, ":" if ":" in text else "--") for text in (answer, truth))
    if given == wanted:
        return True
    if len(given) == 1 or len(wanted) == 1:
        ratio, other = (given, truth) if len(wanted) == 1 else (wanted, answer)
        is_time = CLOCK.fullmatch(without_spaces(":".join(ratio))) and (gcd(*map(int, ratio)) > 1 or ratio[1][0] == "0")
        return len(ratio) == 2 and not is_time and same_formula(f"({ratio[0]})/({ratio[1]})", other)
    if len(given) != len(wanted) or CLOCK.fullmatch(without_spaces(truth)) or re.search(r":0\d", answer + truth):
        return False
    if "0" in given + wanted:  # a game's score, such as 3:0, cannot be reduced
        return False
    pairs = zip(given[1:], wanted[1:], strict=True)
    return all(same_formula(f"({left})/({given[0]})", f"({right})/({wanted[0]})") for left, right in pairs)


def is_rounding(exact: str, rounded: str, to_whole_numbers: bool) -> bool:
    """Return whether `rounded` is the same quantity as `exact`, perhaps rounded to fewer decimals."""
    first, second = read_quantity(exact), read_quantity(rounded)
    if not first or not second or not _same_kind(first, second):
        return False
    decimal = re.fullmatch(r"-?\d*\.(\d+)|-?\d+", second.value)
    if not decimal or not (decimal[1] or to_whole_numbers or second.scale < 1):
        return _same_value(scaled(first), scaled(second))
    factor = 10 ** len(decimal[1] or "") / second.scale
    nearest = rf"\lfloor ({scaled(first)}) \cdot \frac{{{factor.numerator}}}{{{factor.denominator}}} + 0.5 \rfloor"
    return same_formula(nearest, second.value.replace(".", ""))
