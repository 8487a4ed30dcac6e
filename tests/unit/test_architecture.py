"""The rules of the layout that the import rules cannot see."""

import ast
import doctest
import importlib
from pathlib import Path

import pytest

import verl_ext

SOURCES = {path: path.read_text() for path in Path(verl_ext.__file__).parent.rglob("*.py")}


def test_no_function_outside_config_takes_the_whole_plan():
    takers = [
        path.name
        for path, text in SOURCES.items()
        if path.parent.name != "config" and ("Plan" in text or "Resolved" in text)
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.arg) and node.annotation and ast.unparse(node.annotation) in ("Plan", "Resolved")
    ]
    assert not takers


@pytest.mark.parametrize("path", [path for path, text in SOURCES.items() if ">>>" in text], ids=lambda path: path.name)
def test_the_examples_in_docstrings_hold(path):
    name = ".".join(path.relative_to(Path(verl_ext.__file__).parents[1]).with_suffix("").parts)
    assert not doctest.testmod(importlib.import_module(name)).failed


def test_every_public_name_has_an_example():
    for name in verl_ext.__all__:
        assert f"{name}(" in getattr(verl_ext, name).__doc__, name
