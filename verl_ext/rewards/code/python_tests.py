"""Completes a test that is written in Python, and works out which of its names are the program's.

A program must not be able to redefine what its test relies on, such as `abs`, `math` or a helper from the prompt.
Nothing is run here: the test is only parsed.
"""

import ast
import builtins
import re
import symtable
import sys
import textwrap
import warnings
from dataclasses import dataclass

from verl_ext.rewards.code.blocks import last_code_block
from verl_ext.rewards.code.harness.main import CANDIDATE
from verl_ext.rewards.code.uncalled_tests import BadTest, missing_calls, nodes_of

_MODULES = {name: name for name in sys.stdlib_module_names} | {"np": "numpy", "numpy": "numpy", "pd": "pandas"}
"""The modules that a test may use without importing them, by the name that it would use."""
_GIVEN_NAMES = {*dir(builtins), "exit", "quit", "__file__", CANDIDATE}


@dataclass(frozen=True)
class TestScript:
    """A script that ends without an error if the program is right."""

    source: str
    names: list[str]
    """The names that it takes from the program."""
    entry_point: str | None
    """The function under test, which the program must define. If empty, it is the last that the program defines."""
    modules: list[str]
    """The packages that it needs in the sandbox."""


def complete_test(parts: list[str], entry_point: str | None, prompt: str) -> TestScript:
    """Join pieces of test code into a script. Test functions that nothing calls are called at its end."""
    with warnings.catch_warnings(action="ignore"):  # data sets are full of invalid escapes such as "\d"
        try:
            statements = [statement for part in parts for statement in ast.parse(textwrap.dedent(part)).body]
            return _complete(statements, entry_point or None, prompt)
        except (SyntaxError, RecursionError) as error:
            raise BadTest(f"it is not valid Python ({error})") from None


def _complete(statements: list[ast.stmt], entry_point: str | None, prompt: str) -> TestScript:
    statements = [statement for statement in statements if not _stands_for_program(statement, entry_point)]
    calls = missing_calls(statements)
    if entry_point is None and any(CANDIDATE in call for call in calls):
        entry_point = ["", *re.findall(r"\bdef (\w+)\(", prompt)][-1]  # the prompt's last function, if it has one
    statements += ast.parse("\n".join(calls)).body
    if entry_point is None:
        entry_point = _checked_function(statements)
    statements = [*_helpers_from(prompt, statements, entry_point), *statements]
    modules = _modules_used(statements)
    names = _undefined_names(statements) - _GIVEN_NAMES - modules
    if not names and entry_point is None:
        entry_point = _redefined_builtin(statements)
    imports = ast.parse("\n".join(f"import {_MODULES[name]} as {name}" for name in sorted(modules))).body
    futures_first = sorted([*imports, *statements], key=lambda node: getattr(node, "module", "") != "__future__")
    return TestScript(_source(futures_first), sorted(names), entry_point, _imported_packages(futures_first))


def _source(statements: list[ast.stmt]) -> str:
    return ast.unparse(ast.Module(statements, type_ignores=[]))


def _imported_packages(statements: list[ast.stmt]) -> list[str]:
    """Return the packages outside the standard library that the test imports, other than in a `try`."""
    optional = {node for block in nodes_of(statements) if isinstance(block, ast.Try) for node in ast.walk(block)}
    names = []
    for node in nodes_of(statements):
        if isinstance(node, ast.Import | ast.ImportFrom) and node not in optional:
            names += [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    return sorted({name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"", "solution"})


def _stands_for_program(statement: ast.stmt, entry_point: str | None) -> bool:
    """Tell whether this is `from solution import ...`, or the prompt's outline of a function that is to be written."""
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "solution"
    return isinstance(statement, ast.FunctionDef) and (statement.name == entry_point or _is_outline(statement))


def _is_outline(function: ast.FunctionDef) -> bool:
    """Tell whether the function has a docstring, and besides that at most `...` or `pass`."""
    return bool(ast.get_docstring(function)) and all(
        isinstance(line, ast.Pass) or (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
        for line in function.body
    )


def _checked_function(statements: list[ast.stmt]) -> str | None:
    """Return `name` if the test ends with `check(name)`."""
    found = re.fullmatch(r"check\((\w+)\)", ast.unparse(statements[-1]))
    return found[1] if found and found[1] in _undefined_names(statements) else None


def _helpers_from(prompt: str, statements: list[ast.stmt], entry_point: str | None) -> list[ast.stmt]:
    """Return the finished functions in the prompt's code, if the test uses one, as HumanEval's may use `poly`."""
    if not entry_point:  # a finished function may then be the faulty one that the model is to repair
        return []
    try:
        given = ast.parse(last_code_block(prompt) or prompt).body
    except (SyntaxError, ValueError):
        return []
    imports = [node for node in given if isinstance(node, ast.Import | ast.ImportFrom)]
    helpers = [node for node in given if isinstance(node, ast.FunctionDef)]
    helpers = [helper for helper in helpers if not _stands_for_program(helper, entry_point)]
    return [*imports, *helpers] if _undefined_names(statements) & {helper.name for helper in helpers} else []


def _undefined_names(statements: list[ast.stmt]) -> set[str]:
    """Return the global names that the code reads and never defines."""
    scopes = [module := symtable.symtable(_source(statements), "<test>", "exec")]
    read = set()
    for scope in scopes:  # the list grows during the loop
        scopes += scope.get_children()
        read |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return read - {symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned() or symbol.is_imported()}


def _modules_used(statements: list[ast.stmt]) -> set[str]:
    """Return the undefined names that stand for modules: `math` in `math.pi`, but not `bisect` in `bisect(a, 3)`."""
    nodes = list(nodes_of(statements))
    before_a_dot = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    used_otherwise = {node.id for node in nodes if isinstance(node, ast.Name) and node not in before_a_dot}
    return (_undefined_names(statements) & _MODULES.keys()) - used_otherwise


def _redefined_builtin(statements: list[ast.stmt]) -> str:
    """Return the function under test where that has a builtin's name, as in `assert sum(10, 15) == 6`.

    It is taken to be the innermost call of the first statement that has one.
    """
    undefined = _undefined_names(statements)
    for statement in statements:
        called = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
        if names := [node.id for node in called if isinstance(node, ast.Name) and node.id in undefined]:
            return names[-1]
    raise BadTest("it uses nothing that the program would define")
