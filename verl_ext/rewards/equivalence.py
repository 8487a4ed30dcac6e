"""The forgiving scorer: math-verify, with every way from text to `eval` closed."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended import latex2sympy
from sympy.parsing import sympy_parser

from verl_ext.rewards.scorers import last_boxed

MARKER = re.compile(r"(?i)(?:####|\banswer(?:\s+is\b:?|[\s*]*:))[\s*]*([^\n]+)")

# Its own alarms would make a score depend on the clock unnoticed. They are off, and it need not say so.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def judge(response: str, truth: str) -> tuple[bool, str]:
    """Whether the response's final answer equals the truth, and that answer."""
    truth = last_boxed(truth) or truth.strip()
    markers = list(MARKER.finditer(response))
    final = response[markers[-1].start(1) :] if markers else response
    stated = _bare(last_boxed(final) or (markers[-1][1] if markers else final.strip().rpartition("\n")[2]))
    if stated and stated.casefold() == _bare(truth).casefold():
        return True, stated
    if re.fullmatch(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*", truth):  # as products of letters, "no" would equal "on"
        return False, stated
    with _without_eval():
        gold = _parse(truth if re.fullmatch(r"\$.+\$", truth) else f"\\boxed{{{truth}}}")
        is_formula = markers and not re.search(r"(?<![\\A-Za-z])[A-Za-z]{2}|\$|\\[(\[]", stated)
        found = _parse(f"\\boxed{{{stated}}}") if is_formula else []
        if len(found) < 2:  # a parsed answer comes with its text; one that failed is text alone
            found = (_parse(f"Answer: {final}") if markers else []) or _parse(response)
        return math_verify.verify(gold, found, timeout_seconds=None), str(found[-1]) if found else ""


def _bare(text: str) -> str:
    return re.sub(r"^\\text(?:bf)?\{([^{}]*)\}$", r"\1", text.strip().lstrip("* ").rstrip("*. "))


def _parse(text: str) -> list[Any]:
    return math_verify.parse(text, parsing_timeout=None)


def _literal(text: str, *_: Any, **__: Any) -> Any:
    if re.fullmatch(r"[-+]?[0-9]+", text):
        return sympy.Integer(int(text))
    return sympy.Symbol(text) if text.isidentifier() else sympy.Float(text)


def _arithmetic(text: str, **_: Any) -> Any:
    return latex2sympy(text.replace("**", "^"))


@contextmanager
def _without_eval() -> Iterator[None]:
    """math-verify hands arithmetic, and sympy any string, to `parse_expr`, which runs it as Python."""
    saved = sympy_parser.parse_expr, math_verify.parser.parse_expr
    sympy_parser.parse_expr, math_verify.parser.parse_expr = _literal, _arithmetic
    try:
        yield
    finally:
        sympy_parser.parse_expr, math_verify.parser.parse_expr = saved
