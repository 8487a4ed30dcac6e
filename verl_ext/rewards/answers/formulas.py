"""Parses and compares LaTeX with math-verify, but with another tolerance, nothing dropped and no way to `eval`."""

import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import grader
from sympy.parsing import sympy_parser

from verl_ext.rewards.answers.notation import WORD, tight
from verl_ext.rewards.answers.parts import DEEPEST_NESTING, INEQUALITY, JOINT, sides, split

RELATIVE, ABSOLUTE = sympy.Rational(1, 10**5), sympy.Rational(5, 10**7)
"""A decimal must be within both. The first tells tiny numbers apart, the second 1000000.5 from a million."""
LARGEST_EXPONENT = 10**5
HOPELESS = re.compile(r"(\D.{0,11}?)\1{11}|\d(?:\^[{(]?\d+){3}|(?:\^\{?|binom\{|amma\()\d{7}")
"""A loop, a tower of powers or a vast argument, over which even the parser may take minutes."""
MISREAD = re.compile(
    r"[\d)]\}? ?_|\\(?:approx|[lc]?dots|text|variable|p?mod|bmod|notin|subset|supset)|['\"%:]"
    r"|\^\{?T\b|\| ?[_^]\{?[A-Za-z]"
    r"|(?<![\w^.])(?<!frac )[\d.]+ [\d.]|(?<![\\A-Za-z])[A-Za-z]+\d"
)
"""What the parser would drop or misread: a base, a prime, `...`, numbers side by side (it adds them), `H2O`."""
PRODUCT = re.compile(
    r"((?<![\w^.])(?<![_^]\{)\d+|\)|(?<![_^]\{\d)(?<![_^]\{\d\d)\})"  # but for an index or a power, as in \log_2(8)
    r" ?(?=\(|\\binom|(?<=\))(?:\d|\\[dt]?frac)|(?<=\d)\{)"
)
"""It reads a whole number before any rational as a mixed number, so that `2(3)` would be 5."""
KEEP_CASE = ConversionConfig(lowercase_symbols=False)
CLEAN_UP = NormalizationConfig(basic_latex=True, malformed_operators=True, nits=True, boxed="none")

# Its own alarms would make a score depend on the clock unnoticed. They are off, and it need not say so.
logging.getLogger("math_verify").setLevel(logging.ERROR)
_simplifies_to_zero, _solves_alike = grader.sympy_symbolic_eq, grader.sympy_solve_and_compare


def same_formula(answer: str, truth: str) -> bool:
    if len(answer) > 200 + 2 * len(truth):
        return False
    with _adapted():
        found, gold = _parse(answer), _parse(truth)
        if found is None or gold is None:
            return False
        if _is_huge(found) or _is_huge(gold):
            return bool(found == gold)
        return grader.verify(gold, found, allow_set_relation_comp=True, timeout_seconds=None)


def same_region(answer: str, truth: str) -> bool:
    """For inequalities and sets: `x < 1 or x > 2` is `(-\\infty, 1) \\cup (2, \\infty)`."""
    if len(answer) > 200 + 2 * len(truth):
        return False
    are_inequalities = all(INEQUALITY.search(text) and len(split(text, JOINT)) == 1 for text in (answer, truth))
    if are_inequalities and same_formula(answer, truth):
        return True
    with _adapted(), suppress(Exception):  # sympy cannot turn every condition into a set
        (found, names), (gold, wanted) = _region(answer), _region(truth)
        if isinstance(found, sympy.Set) and isinstance(gold, sympy.Set) and len(names | wanted) <= 1:
            return grader.verify(gold, found, timeout_seconds=None)
    return False


def _region(text: str) -> tuple[Any, set[str]]:
    """The set that a condition describes, and the names of its variables."""
    if not INEQUALITY.search(text):
        *left_sides, region = sides(text)
        parsed = _parse(region)
        return None if _is_huge(parsed) else parsed, set(left_sides)
    conditions = [grader.unwrap_fcs(_parse(condition)) for condition in split(text, JOINT)]
    if any(map(_is_huge, conditions)):
        return None, set()
    regions = [condition.as_set() for condition in conditions]
    shared = sympy.Intersection(*regions)
    is_union = " or " in text or (shared.is_empty and " and " not in text)
    names = {str(name) for condition in conditions for name in condition.free_symbols}
    return sympy.Union(*regions) if is_union else shared, names


def fingerprint(text: str) -> str:
    """A text that equal formulas share: their values at two points. Nothing is simplified or solved for it."""
    with _adapted(), suppress(Exception):
        formula = _parse(text) if len(text) < 200 else None
        if formula is None or _is_huge(formula) or formula.has(sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit):
            return tight(text)
        if not isinstance(formula, sympy.Expr):
            return str(getattr(formula, "canonical", formula))
        offsets = {name: sympy.Rational(zlib.crc32(str(name).encode()), 2**32) for name in formula.free_symbols}
        points = [{name: start + offset for name, offset in offsets.items()} for start in (1, -2)]
        values = [complex(formula.evalf(30, subs=point)) for point in points]
        if all(1e-300 < abs(value) < 1e300 for value in values):
            return " ".join(dict.fromkeys(f"{value if value.imag else value.real:.15g}" for value in values))
    return tight(text)


@lru_cache(maxsize=256)  # a truth comes once for each answer of its group
def _parse(text: str) -> Any:
    depth = max(accumulate((sign in "([{") - (sign in ")]}") for sign in text), default=0)
    if depth > DEEPEST_NESTING or HOPELESS.search(text) or MISREAD.search(text):
        return None
    if WORD.search(text) and not re.search(r"\\(?:begin|operatorname)", text):  # as products, "listen" is "silent"
        return None
    text = PRODUCT.sub(r"\1\\cdot ", text.replace("°", ""))
    # Hydra pins antlr 4.9.3, and the grammar built for it lacks a lone \gamma. The converter asks for that rule
    # before it handles a percentage, so neither may reach it: the caller has rewritten percentages.
    text = re.sub(r"\\([gG])amma(?! ?\()", lambda found: "γ" if found[1] == "g" else "Γ", text)
    with suppress(Exception):  # it raises plain exceptions
        text = normalize_latex(text, CLEAN_UP)
        is_real = not grader.should_treat_as_complex(text)
        return latex2sympy(text, is_real=is_real, normalization_config=None, conversion_config=KEEP_CASE)
    return None


def _is_huge(formula: Any) -> bool:
    """Whether working it out would never end. Inner terms come first, so that each estimate here is cheap."""
    for node in sympy.postorder_traversal(list(formula) if isinstance(formula, sympy.MatrixBase) else formula):
        if isinstance(node, sympy.Pow | sympy.exp | sympy.factorial) and node.args[-1].is_number:
            with suppress(Exception):  # such as a matrix's power
                size = abs(node.args[-1].evalf(5))
                if node.is_Pow and node.base.is_number:
                    size *= max(1, abs(sympy.log(abs(node.base.evalf(5)) + 1)))
                if size > LARGEST_EXPONENT:
                    return True
    return False


def _same_value(left: Any, right: Any, *_: Any) -> bool:
    """Stands in for math-verify's test, which rounds to 6 decimals, wherever it compares two terms."""
    if left.is_Matrix or right.is_Matrix:
        left, right = left.doit(), right.doit()
        return left.is_Matrix and right.is_Matrix and left.shape == right.shape and all(map(_same_value, left, right))
    is_rounded = left.has(sympy.Float) or right.has(sympy.Float)
    left, right = (
        side.xreplace({decimal: sympy.Rational(str(decimal)) for decimal in side.atoms(sympy.Float)}).doit()
        for side in (left, right)
    )
    if left == right or (left.is_Rational and right.is_Rational and not is_rounded):
        return bool(left == right)
    # Trying one point refutes most wrong answers at once, where simplifying may take minutes.
    variables = sorted((left - right).free_symbols, key=str)
    point = {variable: sympy.Rational(13 + 6 * index, 11) for index, variable in enumerate(variables)}
    gap, *sizes = (abs(term.evalf(60, subs=point)) for term in (left - right, left, right))
    if all(value.is_Number and value.is_finite for value in (gap, *sizes)):
        if not variables and gap <= min(sizes) * (RELATIVE if is_rounded else 1e-50) and gap <= ABSOLUTE:
            return True
        if gap > 1e-40 * max(1, *sizes):
            return False
    return (left - right).evalf() == 0 or _simplifies_to_zero(left, right)


def _same_solutions(gold: Any, found: Any, *precision: Any) -> bool:
    """math-verify takes any two equations without solutions for equal."""
    return bool(sympy.solve(gold, gold.free_symbols)) and _solves_alike(gold, found, *precision)


def _literal(text: str, *_: Any, **__: Any) -> Any:
    if re.fullmatch(r"[-+]?[0-9]+", text):
        return sympy.Integer(int(text))
    return sympy.Symbol(text) if text.isidentifier() else sympy.Float(text)


@contextmanager
def _adapted() -> Iterator[None]:
    """sympy hands any string to `parse_expr`, which runs it as Python. Other code keeps the libraries as they are."""
    replacements = [
        (sympy_parser, "parse_expr", _literal),
        (grader, "sympy_numeric_eq", _same_value),
        (grader, "sympy_compare_symbols", _same_value),  # it ignores case
        (grader, "sympy_symbolic_eq", lambda *_: False),
        (grader, "sympy_solve_and_compare", _same_solutions),
    ]
    saved = [(module, name, getattr(module, name)) for module, name, _ in replacements]
    for module, name, function in replacements:
        setattr(module, name, function)
    try:
        yield
    finally:
        for module, name, function in saved:
            setattr(module, name, function)
