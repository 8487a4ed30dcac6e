"""Calling a generator's own scorer, without letting it run the model's answer as Python.

Some scorers pass the answer to `eval`, or to sympy's `parse_expr`, which calls `eval`. They are listed here, and a test
compares the lists with the package's source.
"""

import ast
import json
import re
import sys
from functools import cache
from typing import Any

EVALUATE_LISTS = frozenset({"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"})
"""These try the answer as a Python list. They are given `ast.literal_eval` in place of `eval`."""
PARSE_FORMULAS = frozenset(
    {"countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"}
)
"""These parse the answer with sympy. They see it only if it is a plain formula."""

_FUNCTIONS = r"a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|Abs|pi"
_FORMULA_TOKEN = rf"\d+(?:\.\d+)?|(?:{_FUNCTIONS}|[A-Za-z])(?![A-Za-z])|[-+*/^(),\s]"
_FORMULA = re.compile(rf"(?>{_FORMULA_TOKEN})*+", re.ASCII)
"""Numbers, single letters, known functions and operators, as in `3*x**2 + sin(x)`: no attribute, text or other name."""


def score_entry(name: str, settings: dict[str, Any], answer: str, entry: str) -> float:
    """Return what the generator's scorer gives a bare answer, from 0 to 1. `entry` is a Python literal."""
    if name in PARSE_FORMULAS and not _FORMULA.fullmatch(answer):
        return 0.0
    dataset, parsed_entry = _dataset(name, json.dumps(settings)), ast.literal_eval(entry)
    try:
        return float(dataset.score_answer(answer, parsed_entry))
    except Exception:  # some scorers raise on an answer that they cannot parse, which is just a wrong one
        return 0.0


@cache
def _dataset(name: str, settings: str) -> Any:
    import reasoning_gym

    dataset = reasoning_gym.create_dataset(name, seed=0, **json.loads(settings))
    if name in EVALUATE_LISTS:
        vars(sys.modules[type(dataset).__module__])["eval"] = ast.literal_eval
    return dataset
