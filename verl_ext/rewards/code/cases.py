"""Reading a code task's ground truth into cases. Each case is one run of the program in the sandbox."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from verl_ext.core.errors import UserError
from verl_ext.rewards.code.python_tests import TestScript, complete_test
from verl_ext.rewards.code.uncalled_tests import BadTest

_FORMS = (
    "Give a list of asserts, a test function as in HumanEval, or JSON with inputs and outputs. "
    "If the tests are in another column, name it in data.answer_key."
)
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
"""MBPP's columns with code that its asserts need."""


@dataclass(frozen=True)
class StdinCase:
    """A script's input, and what it must print."""

    stdin: str
    expected: str


@dataclass(frozen=True)
class CallCase:
    """Calls of one function, as verl's `fn_name` asks for. Each has its arguments, and each reading of its result."""

    function: str
    calls: list[tuple[list[Any], list[Any]]]


Case = StdinCase | CallCase | TestScript


def read_cases(truth: Any, columns: Mapping[str, Any], prompt: str, separately: bool) -> list[Case]:
    """Return the cases in a truth, or raise `UserError`. `columns` are the row's others, such as `entry_point`.

    Unless each test is to be scored `separately`, those that can share a run form one case.
    """
    try:
        if not (cases := _cases(_parsed(truth), columns, prompt, separately)):
            raise BadTest("it is empty")
    except BadTest as error:
        raise UserError(f"The ground truth {truth!r:.80} is no test of code: {error}. {_FORMS}") from None
    return cases


def _parsed(truth: Any) -> Any:
    """Read a list or an object that was saved as text, in JSON or as Python prints it."""
    if isinstance(truth, str) and truth.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(truth.strip())
    return truth.tolist() if hasattr(truth, "tolist") else truth


def _cases(truth: Any, columns: Mapping[str, Any], prompt: str, separately: bool) -> list[Case]:
    if isinstance(truth, list) and truth and all(isinstance(pair, dict) for pair in truth):
        if not all({"input", "output"} <= pair.keys() for pair in truth):
            raise BadTest("each object in the list needs an input and an output")
        truth = {"inputs": [pair["input"] for pair in truth], "outputs": [pair["output"] for pair in truth]}
    fields = truth if isinstance(truth, dict) else {"test": truth}
    if not (tests := fields.get("assert_case") or fields.get("test")):
        return _input_output_cases(fields, separately) if isinstance(truth, dict) else []
    if any(fields.get("outputs") or ()):
        raise BadTest("it has both asserts and outputs")
    known = {**columns, **{name: value for name, value in fields.items() if value}}
    setup = [code for column in _SETUP_COLUMNS for code in _texts(known.get(column) or [])]
    is_independent = separately and fields.get("assert_case")  # the entries of a plain list may build on each other
    groups = [[test] for test in _texts(tests)] if is_independent else [_texts(tests)]
    prompt = fields.get("prompt") or prompt
    return [complete_test([*setup, *group], known.get("entry_point"), prompt) for group in groups]


def _texts(value: Any) -> list[str]:
    texts = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise BadTest("a test must be text")
    return list(texts)


def _input_output_cases(fields: dict[str, Any], separately: bool) -> list[Case]:
    inputs, outputs = fields.get("inputs"), fields.get("outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise BadTest("it needs lists of inputs and outputs of one length")
    pairs = list(zip(inputs, outputs, strict=True))
    if not (function := fields.get("fn_name")):
        if None in outputs:
            raise BadTest("an output is null")
        return [StdinCase(_as_lines(given), _as_lines(expected)) for given, expected in pairs]
    calls = [_call(given, expected) for given, expected in pairs]
    # APPS and TACO write the result 7 as [7]. That reading needs every output of the row to be such a list.
    if all(isinstance(result, list) and len(result) == 1 for _, [result] in calls):
        calls = [(arguments, [result, result[0]]) for arguments, [result] in calls]
    if separately or not calls:
        return [CallCase(function, [call]) for call in calls]
    return [CallCase(function, calls)]


def _as_lines(value: Any) -> str:
    if isinstance(value, list):
        return "".join(f"{line}\n" for line in value)
    return "" if value is None else str(value)


def _call(given: Any, expected: Any) -> tuple[list[Any], list[Any]]:
    """Return a call's arguments and its result. verl writes both as JSON text, with a line for each argument."""
    if isinstance(given, str):
        try:
            given = [json.loads(line) for line in given.split("\n") if line.strip()]
        except ValueError:
            raise BadTest("with fn_name, each line of an input must be JSON") from None
        with suppress(ValueError, TypeError):  # a string may stand without its quotes
            expected = json.loads(expected)
    return given if isinstance(given, list) else [given], [expected]
