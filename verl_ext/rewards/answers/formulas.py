"""Parses and compares LaTeX formulas with math-verify.

We change three things: decimals have a relative tolerance, input that the parser would partly drop is refused, and no
text can reach Python's `eval`.
"""

import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import grader
from sympy.parsing import sympy_parser

from verl_ext.rewards.answers.notation import WORD, without_spaces
from verl_ext.rewards.answers.parts import INEQUALITY, LIST_SEPARATOR, MAX_NESTING, sides, split

RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = sympy.Rational(1, 10**5), sympy.Rational(5, 10**7)
"""A decimal must be within both tolerances. The first tells tiny numbers apart, the second 1000000.5 from a million."""
MAX_EXPONENT = 10**5
TOO_SLOW_TO_PARSE = re.compile(r"(\D.{0,11}?)\1{11}|\d(?:\^[{(]?\d+){3}|(?:\^\{?|binom\{|amma\()\d{7}")
"""Input on which even the parser may take minutes: a repetition loop, a tower of powers or a huge argument."""
MISREAD = re.compile(
    r"[\d)]\}? ?_|\\(?:approx|[lc]?dots|text|variable|p?mod|bmod|notin|subset|supset)|['\"%:]"
    r"|\^\{?T\b|\| ?[_^]\{?[A-Za-z]"
    r"|(?<![\w^.])(?<!frac )[\d.]+ [\d.]|(?<![\\A-Za-z])[A-Za-z]+\d"
)
"""What the parser would drop or misread: a base, a prime, `...`, numbers side by side (it adds them), `H2O`."""
IMPLICIT_PRODUCT = re.compile(
    # but not after an index or a power, as in \log_2(8)
    r"((?<![\w^.])(?<![_^]\{)\d+|\)|(?<![_^]\{\d)(?<![_^]\{\d\d)\})"
    r" ?(?=\(|\\binom|(?<=\))(?:\d|\\[dt]?frac)|(?<=\d)\{)"
)
"""Implicit multiplication, which must be spelt out: the parser would read `2(3)` as the mixed number 5."""
_DEPTH_CHANGE = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)
KEEP_CASE = ConversionConfig(lowercase_symbols=False)
CLEAN_UP = NormalizationConfig(basic_latex=True, malformed_operators=True, nits=True, boxed="none")

# math-verify's timeouts are off, because they would make a score depend on the clock. Hide its warning about that.
logging.getLogger("math_verify").setLevel(logging.ERROR)
# Saved here, because `_patched_libraries` replaces them with functions that still need them.
_original_symbolic_eq = grader.sympy_symbolic_eq
_original_solve_and_compare = grader.sympy_solve_and_compare


def same_formula(answer: str, truth: str) -> bool:
    """Return whether two formulas are mathematically equal. One that cannot be parsed equals nothing."""
    if _is_too_long(answer, truth):
        return False
    with _patched_libraries():
        found, gold = _parse(answer), _parse(truth)
        if found is None or gold is None:
            return False
        if _is_huge(found) or _is_huge(gold):
            return bool(found == gold)
        return grader.verify(gold, found, allow_set_relation_comp=True, timeout_seconds=None)


def same_region(answer: str, truth: str) -> bool:
    r"""Return whether inequalities or sets cover the same numbers.

    For example, `x < 1 or x > 2` and `(-\infty, 1) \cup (2, \infty)` do.
    """
    if _is_too_long(answer, truth):
        return False
    are_inequalities = all(
        INEQUALITY.search(text) and len(split(text, LIST_SEPARATOR)) == 1 for text in (answer, truth)
    )
    if are_inequalities and same_formula(answer, truth):
        return True
    with _patched_libraries(), suppress(Exception):  # sympy cannot turn every condition into a set
        found, found_variables = _region(answer)
        gold, gold_variables = _region(truth)
        if isinstance(found, sympy.Set) and isinstance(gold, sympy.Set) and len(found_variables | gold_variables) <= 1:
            return grader.verify(gold, found, timeout_seconds=None)
    return False


def _is_too_long(answer: str, truth: str) -> bool:
    """An answer that is far longer than the truth is not worth the time that parsing it may take."""
    return len(answer) > 200 + 2 * len(truth)


def _region(text: str) -> tuple[Any, set[str]]:
    """Return the set that a condition describes, and the names of its variables."""
    if not INEQUALITY.search(text):
        *left_sides, region = sides(text)
        parsed = _parse(region)
        return (None if _is_huge(parsed) else parsed), set(left_sides)
    conditions = [grader.unwrap_fcs(_parse(condition)) for condition in split(text, LIST_SEPARATOR)]
    if any(map(_is_huge, conditions)):
        return None, set()
    regions = [condition.as_set() for condition in conditions]
    shared = sympy.Intersection(*regions)
    # A comma means "and" in "x > 1, x < 2", but "or" in "x < 1, x > 2", where no number meets both.
    is_union = " or " in text or (shared.is_empty and " and " not in text)
    names = {str(name) for condition in conditions for name in condition.free_symbols}
    return (sympy.Union(*regions) if is_union else shared), names


def fingerprint(text: str) -> str:
    """Return a text that equal formulas share: their values at two fixed points. It needs no slow simplification."""
    with _patched_libraries(), suppress(Exception):
        formula = _parse(text) if len(text) < 200 else None
        if formula is None or _is_huge(formula) or formula.has(sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit):
            return without_spaces(text)
        if not isinstance(formula, sympy.Expr):
            return str(getattr(formula, "canonical", formula))
        # Each variable gets an offset in [0, 1) from its name, so that x + 1 and y + 1 differ.
        offsets = {name: sympy.Rational(zlib.crc32(str(name).encode()), 2**32) for name in formula.free_symbols}
        points = [{name: start + offset for name, offset in offsets.items()} for start in (1, -2)]
        values = [complex(formula.evalf(30, subs=point)) for point in points]
        if all(1e-300 < abs(value) < 1e300 for value in values):
            return " ".join(dict.fromkeys(f"{value if value.imag else value.real:.15g}" for value in values))
    return without_spaces(text)


@lru_cache(maxsize=256)  # every answer of a group has the same truth
def _parse(text: str) -> Any:
    """Return a sympy expression, or None if the text cannot be parsed safely and completely."""
    depth = max(accumulate(_DEPTH_CHANGE.get(character, 0) for character in text), default=0)
    if depth > MAX_NESTING or TOO_SLOW_TO_PARSE.search(text) or MISREAD.search(text):
        return None
    # Read as products of variables, "listen" would equal "silent".
    if WORD.search(text) and not re.search(r"\\(?:begin|operatorname)", text):
        return None
    text = IMPLICIT_PRODUCT.sub(r"\1\\cdot ", text.replace("°", ""))
    # Hydra pins antlr 4.9.3, and the parser's grammar for that version has no rule for a lone \gamma, so it is written
    # as a letter. The missing rule also breaks percentages, which is why `MISREAD` refuses a "%".
    text = re.sub(r"\\([gG])amma(?! ?\()", lambda found: "γ" if found[1] == "g" else "Γ", text)
    with suppress(Exception):  # the parser raises bare `Exception`s
        text = normalize_latex(text, CLEAN_UP)
        is_real = not grader.should_treat_as_complex(text)
        return latex2sympy(text, is_real=is_real, normalization_config=None, conversion_config=KEEP_CASE)
    return None


def _is_huge(formula: Any) -> bool:
    """Return whether a formula is too large to evaluate. Inner terms come first, which keeps each estimate cheap."""
    for node in sympy.postorder_traversal(list(formula) if isinstance(formula, sympy.MatrixBase) else formula):
        if isinstance(node, sympy.Pow | sympy.exp | sympy.factorial) and node.args[-1].is_number:
            with suppress(Exception):  # for example, the power of a matrix has no size
                # Roughly the logarithm of the result: |exponent| * max(1, log(|base| + 1))
                size = abs(node.args[-1].evalf(5))
                if node.is_Pow and node.base.is_number:
                    size *= max(1, abs(sympy.log(abs(node.base.evalf(5)) + 1)))
                if size > MAX_EXPONENT:
                    return True
    return False


def _same_value(left: Any, right: Any, *_: Any) -> bool:
    """Compare two terms, in place of math-verify's comparison, which rounds to 6 decimals."""
    if left.is_Matrix or right.is_Matrix:
        left, right = left.doit(), right.doit()
        return left.is_Matrix and right.is_Matrix and left.shape == right.shape and all(map(_same_value, left, right))
    is_rounded = left.has(sympy.Float) or right.has(sympy.Float)
    left, right = (  # make decimals exact: 0.1 becomes 1/10
        side.xreplace({decimal: sympy.Rational(str(decimal)) for decimal in side.atoms(sympy.Float)}).doit()
        for side in (left, right)
    )
    if left == right or (left.is_Rational and right.is_Rational and not is_rounded):
        return bool(left == right)
    # Evaluating at one point refutes most wrong answers at once, whereas simplifying may take minutes.
    variables = sorted((left - right).free_symbols, key=str)
    # The variables get 13/11, 19/11, ...: arbitrary values, unlikely to be roots or poles.
    point = {variable: sympy.Rational(13 + 6 * index, 11) for index, variable in enumerate(variables)}
    gap, *sizes = (abs(term.evalf(60, subs=point)) for term in (left - right, left, right))
    if all(value.is_Number and value.is_finite for value in (gap, *sizes)):
        tolerance = RELATIVE_TOLERANCE if is_rounded else 1e-50  # exact values agree to nearly all of the 60 digits
        if not variables and gap <= min(sizes) * tolerance and gap <= ABSOLUTE_TOLERANCE:
            return True
        if gap > 1e-40 * max(1, *sizes):
            return False
    return (left - right).evalf() == 0 or _original_symbolic_eq(left, right)


def _same_solutions(gold: Any, found: Any, *precision: Any) -> bool:
    """Compare equations by their solutions. math-verify alone takes any two without solutions for equal."""
    return bool(sympy.solve(gold, gold.free_symbols)) and _original_solve_and_compare(gold, found, *precision)


def _parse_literal(text: str, *_: Any, **__: Any) -> Any:
    """Stand in for sympy's `parse_expr`, which runs its string as Python. Accept only a number or a name."""
    if re.fullmatch(r"[-+]?[0-9]+", text):
        return sympy.Integer(int(text))
    return sympy.Symbol(text) if text.isidentifier() else sympy.Float(text)


def math_verify_accepts(response: str, truth: str) -> bool:
    """Return the verdict of math-verify's own rules on a whole response, as verl asks for it."""
    latex, plain_math = math_verify.LatexExtractionConfig(), math_verify.ExprExtractionConfig()
    with _patched_libraries(compares_exactly=False):
        truths = math_verify.parse(f"\\boxed{{{truth}}}", [latex], parsing_timeout=None)
        answers = math_verify.parse(response, [plain_math, latex], parsing_timeout=None)
        return math_verify.verify(truths, answers, timeout_seconds=None)


@contextmanager
def _patched_libraries(compares_exactly: bool = True) -> Iterator[None]:
    """Patch sympy and math-verify for the length of the block only, so that users' code sees them unchanged."""
    comparisons: list[tuple[Any, str, Any]] = [
        (grader, "sympy_numeric_eq", _same_value),
        (grader, "sympy_compare_symbols", _same_value),  # the original ignores case
        (grader, "sympy_symbolic_eq", lambda *_: False),  # `_same_value` calls the original as a last resort
        (grader, "sympy_solve_and_compare", _same_solutions),
    ]
    replacements = [(sympy_parser, "parse_expr", _parse_literal), *(comparisons if compares_exactly else [])]
    saved = [(module, name, getattr(module, name)) for module, name, _ in replacements]
    for module, name, function in replacements:
        setattr(module, name, function)
    try:
        yield
    finally:
        for module, name, function in saved:
            setattr(module, name, function)
