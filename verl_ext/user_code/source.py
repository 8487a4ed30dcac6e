"""Reading Python source without running it."""

import ast
import site
import sysconfig
from collections.abc import Iterator

INSTALLED = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
"""The folders of Python's own modules and of installed packages."""


def meaning(text: str) -> str:
    """The code without its comments and layout."""
    tree = ast.parse(text)
    if "__doc__" not in text and "getdoc" not in text:
        for node in ast.walk(tree):
            documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
            if documented and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
                del node.body[0]  # type: ignore[attr-defined]
    return ast.unparse(tree)


def imports_in(text: str) -> Iterator[tuple[int, str]]:
    """The level and the dotted name of all that a text imports, in functions too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, ".".join(filter(None, [node.module, alias.name]))) for alias in node.names)
