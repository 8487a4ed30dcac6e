"""Parses and compares LaTeX with math-verify, with its tolerance replaced and every way from text to `eval` closed."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from math_verify import grader
from sympy.parsing import sympy_parser

RELATIVE, ABSOLUTE = sympy.Rational(1, 10**5), sympy.Rational(5, 10**7)
"""A decimal must be within both. The first tells tiny numbers apart, the second 1000000.5 from a million."""
LARGEST_EXPONENT = 10**5
DEEPEST_NESTING = 12
HOPELESS = re.compile(r"(\D.{0,11}?)\1{11}|\d(?:\^[{(]?\d+){3}|(?:\^\{?|binom\{|amma\()\d{7}")
"""A loop, a tower of powers or a vast argument, over which even the parser may take minutes."""
CLEAN_UP = NormalizationConfig(basic_latex=True, malformed_operators=True, nits=True, boxed="none")

# Its own alarms would make a score depend on the clock unnoticed. They are off, and it need not say so.
logging.getLogger("math_verify").setLevel(logging.ERROR)
_simplifies_to_zero = grader.sympy_symbolic_eq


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


@lru_cache(maxsize=256)  # a truth comes once for each answer of its group
def _parse(text: str) -> Any:
    depth = max(accumulate((sign in "([{") - (sign in ")]}") for sign in text), default=0)
    if depth > DEEPEST_NESTING or HOPELESS.search(text):
        return None
    # Hydra pins antlr 4.9.3, and the grammar built for it lacks a lone \gamma. The converter asks for that rule
    # before it handles a percentage, so neither may reach it: the caller has rewritten percentages.
    text = re.sub(r"\\([gG])amma(?! ?\()", lambda found: "γ" if found[1] == "g" else "Γ", text)
    with suppress(Exception):  # it raises plain exceptions
        text = normalize_latex(text, CLEAN_UP)
        return latex2sympy(text, is_real=not grader.should_treat_as_complex(text), normalization_config=None)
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


def _literal(text: str, *_: Any, **__: Any) -> Any:
    if re.fullmatch(r"[-+]?[0-9]+", text):
        return sympy.Integer(int(text))
    return sympy.Symbol(text) if text.isidentifier() else sympy.Float(text)


@contextmanager
def _adapted() -> Iterator[None]:
    """sympy hands any string to `parse_expr`, which runs it as Python. Other code keeps the libraries as they are."""
    saved = sympy_parser.parse_expr, grader.sympy_numeric_eq, grader.sympy_symbolic_eq
    sympy_parser.parse_expr, grader.sympy_numeric_eq, grader.sympy_symbolic_eq = _literal, _same_value, lambda *_: False
    try:
        yield
    finally:
        sympy_parser.parse_expr, grader.sympy_numeric_eq, grader.sympy_symbolic_eq = saved
