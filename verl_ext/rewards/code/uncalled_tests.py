"""Finding the tests that a script only defines. Left uncalled, they would pass any program."""

import ast
from collections import Counter
from collections.abc import Iterator

from verl_ext.rewards.code.harness.main import CANDIDATE

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class BadTest(ValueError):
    """A ground truth cannot be read as tests. The message says why."""


def nodes_of(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def missing_calls(statements: list[ast.stmt]) -> list[str]:
    """Return a line that runs each test which nothing calls: HumanEval's `check`, pytest's, unittest's, or a `main`.

    A test that a later one of the same name would hide is renamed, in place.
    """
    definitions = [statement for statement in statements if isinstance(statement, Definition)]
    running = [statement for statement in statements if not isinstance(statement, Definition)]
    used = {name for statement in statements for name in _names_in(statement) if name != getattr(statement, "name", "")}
    unused = [definition for definition in definitions if definition.name not in used]
    repeats = Counter(definition.name for definition in unused)
    for number, definition in enumerate(unused):
        definition.name += f"_{number}" if repeats[definition.name] > 1 else ""
    cases = [definition for definition in definitions if _is_test_case(definition)]
    asserting = [one for one in unused if one not in cases and any(map(_asserts, _reached([one], definitions)))]
    tests = [one for one in unused if one not in cases and _is_test(one, asserts=one in asserting)]
    running += [*tests, *filter(_has_test_methods, cases)]
    if not any(_asserts(node) or isinstance(node, ast.Raise) for node in _reached(running, definitions)):
        if not asserting:
            raise BadTest("none of its methods is named as a test" if cases else "it asserts nothing")
        tests += [definition for definition in asserting if definition not in tests]  # no unused helpers after all
    return [*map(_call_of, tests), *(["import unittest; unittest.main()"] if cases else [])]


def _names_in(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _reached(start: list[ast.stmt], definitions: list[Definition]) -> Iterator[ast.AST]:
    """Return the nodes of these statements, and of the definitions that they lead to."""
    reached = list(start)
    for statement in reached:  # the list grows during the loop
        names = _names_in(statement)
        reached += [definition for definition in definitions if definition.name in names and definition not in reached]
    return nodes_of(reached)


def _asserts(node: ast.AST) -> bool:
    """Tell `assert`, and calls such as `self.assertEqual` and `pytest.raises`."""
    return isinstance(node, ast.Assert) or (
        isinstance(node, ast.Attribute) and node.attr.startswith(("assert", "raises"))
    )


def _is_test_case(definition: Definition) -> bool:
    return isinstance(definition, ast.ClassDef) and any("TestCase" in ast.unparse(base) for base in definition.bases)


def _has_test_methods(definition: Definition) -> bool:
    return any(getattr(line, "name", "").startswith(("test", "runTest")) for line in definition.body)


def _is_test(definition: Definition, asserts: bool) -> bool:
    """Tell a test from an unused helper."""
    if definition.name.lower().startswith(("test", "check")):
        return True
    if isinstance(definition, ast.ClassDef):
        return _has_test_methods(definition)
    return asserts and not definition.args.args


def _call_of(test: Definition) -> str:
    if not isinstance(test, ast.FunctionDef) or test.decorator_list or len(test.args.args) > 1:
        raise BadTest(f"nothing calls {test.name}, and only a plain function is called for you")
    return f"{test.name}({CANDIDATE if test.args.args else ''})"
