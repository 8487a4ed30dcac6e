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
_AM_PM = frozenset({"am", "pm"})


def same_quantity(answer: Quantity, truth: Quantity) -> bool:
    """Return whether two quantities are equal, allowing for a unit or a label that one side leaves out."""
    if (is_same_time := _same_time(answer, truth)) is not None:
        return is_same_time
    if not _same_kind(answer, truth):
        return False
    counts_things = any(side.scale == 1 and side.labels - side.directions for side in (answer, truth))
    if counts_things and min(answer.scale, truth.scale) < 1:  # 25 pupils are not 25%
        return False
    if answer.scale == truth.scale:
        return _same_value(answer.value, truth.value)
    # 50% matches a bare 50, which leaves the scale out, and also 0.5, which applies it.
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
    if not truth.directions <= answer.directions or "bc" in answer.directions - truth.directions:  # a bare year is AD
        return False
    if not (answer.labels <= truth.labels or truth.labels <= answer.labels):
        return False
    if answer.unit and truth.unit:
        return same_unit(answer.unit, truth.unit)
    with_unit, without = (answer, truth) if answer.unit else (truth, answer)
    if with_unit.unit and (without.labels - without.directions or without.scale < 1):  # 5 kg is not 5 apples, nor 5%
        return all(power < 0 for _, power in with_unit.unit)  # but "5 per hour" may be "5 apples"
    return True


def _same_time(answer: Quantity, truth: Quantity) -> bool | None:
    """Compare two times of day. Return None if the quantities are not times of day."""
    if not (answer.labels | truth.labels) & _AM_PM and ":" not in answer.value + truth.value:
        return None
    given, wanted = (read_clock(without_spaces(side.value), side.labels) for side in (answer, truth))
    if not given or not wanted or answer.scale != 1 or truth.scale != 1:
        return None
    truth_is_bare_number = ":" not in truth.value and not truth.labels & _AM_PM
    is_on_the_hour = given[1:] == (0, 0)
    if truth_is_bare_number and (truth.unit or not is_on_the_hour):  # "4" may be 4:00, but "4 km" may not
        return None
    if answer.unit and truth.unit and not same_unit(answer.unit, truth.unit):
        return False
    given_zone, wanted_zone = (side.labels - _AM_PM for side in (answer, truth))  # other labels, such as "EST"
    # If the truth is "3:00", without am or pm, then "3:00 pm" matches too.
    is_as_written = not truth.labels & _AM_PM and read_clock(without_spaces(answer.value), frozenset()) == wanted
    return (given == wanted or is_as_written) and (given_zone <= wanted_zone or wanted_zone <= given_zone)


def _same_value(answer: str, truth: str) -> bool:
    if without_spaces(answer) == without_spaces(truth):
        return True
    if ":" in answer + truth:
        return _same_ratio(answer, truth)
    # In an answer, "5-10" and "10--5" are ranges, but "10-5" is a subtraction unless the truth is a range.
    if read_range(truth) or ((given := read_range(answer)) and (given[0] < given[1] or "--" in answer)):
        return read_range(answer) == read_range(truth)
    left, right = exact_number(answer), exact_number(truth)
    # Plain numbers need sympy only if they are so close that its tolerances decide.
    if left is not None and right is not None and (left == right or abs(left - right) > Fraction(1, 10**6)):
        return left == right
    return same_formula(answer, truth)


def _same_ratio(answer: str, truth: str) -> bool:
    """Compare values of which at least one has a colon: `2:4` equals `1:2` and `1/2`.

    Text that may be a time of day, such as `2:30`, equals a fraction only if it is in lowest terms.
    """
    # "2 to 3" has become "2--3".
    given, wanted = (split(text, ":" if ":" in text else "--") for text in (answer, truth))
    if given == wanted:
        return True
    if len(given) == 1 or len(wanted) == 1:
        ratio, other = (given, truth) if len(wanted) == 1 else (wanted, answer)
        is_time = CLOCK.fullmatch(without_spaces(":".join(ratio))) and (gcd(*map(int, ratio)) > 1 or ratio[1][0] == "0")
        return len(ratio) == 2 and not is_time and same_formula(f"({ratio[0]})/({ratio[1]})", other)
    # If the truth may be a time of day, or a term has a leading zero, only the same terms match.
    if len(given) != len(wanted) or CLOCK.fullmatch(without_spaces(truth)) or re.search(r":0\d", answer + truth):
        return False
    if "0" in given + wanted:  # a game's score, such as 3:0, cannot be reduced
        return False
    pairs = zip(given[1:], wanted[1:], strict=True)
    return all(same_formula(f"({left})/({given[0]})", f"({right})/({wanted[0]})") for left, right in pairs)


def is_rounding(exact: str, rounded: str, to_whole_numbers: bool) -> bool:
    """Return whether `rounded` is the same quantity as `exact`, perhaps rounded to fewer decimals.

    An integer counts as a rounding only with `to_whole_numbers`, or if it is a percentage.
    """
    first, second = read_quantity(exact), read_quantity(rounded)
    if not first or not second or not _same_kind(first, second):
        return False
    decimal = re.fullmatch(r"-?\d*\.(\d+)|-?\d+", second.value)
    if not decimal or not (decimal[1] or to_whole_numbers or second.scale < 1):
        return _same_value(scaled(first), scaled(second))
    # With d decimals, compare floor(exact * 10^d / scale + 0.5) with the digits of `rounded`.
    factor = 10 ** len(decimal[1] or "") / second.scale
    nearest = rf"\lfloor ({scaled(first)}) \cdot \frac{{{factor.numerator}}}{{{factor.denominator}}} + 0.5 \rfloor"
    return same_formula(nearest, second.value.replace(".", ""))
