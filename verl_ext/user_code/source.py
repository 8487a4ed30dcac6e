"""Reading a user's Python files, and finding those that they import, without running them."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from verl_ext.core.errors import UserError

_OWN_LIBRARIES = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


def is_installed(file: str) -> bool:
    """Tell whether a file is of the standard library or of an installed package.

    The package may be in another environment that this one sees, as under `uv run --with`.
    """
    return file.startswith(_OWN_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file


def is_user_defined(value: object) -> bool:
    """Tell whether a module, class or function comes from a script, a notebook or a file that is not installed."""
    module = value if isinstance(value, ModuleType) else sys.modules.get(getattr(value, "__module__", None) or "")
    file = getattr(module, "__file__", None)
    return module is None or module.__name__ == "__main__" or bool(file and not is_installed(file))


def normalized_source(text: str) -> str:
    """Return the code without its comments and layout, and without docstrings unless it may read them."""
    tree = ast.parse(text)
    if "__doc__" not in text and "getdoc" not in text:
        for node in ast.walk(tree):
            may_have_docstring = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
            if may_have_docstring and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
                del node.body[0]  # type: ignore[attr-defined]
    return ast.unparse(tree)


def imports_in(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number of leading dots and the dotted name of every import, including those inside functions."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, ".".join(filter(None, [node.module, alias.name]))) for alias in node.names)


def read_with_imports(main_file: Path, roots: list[Path], only_package: str | None = None) -> dict[str, str]:
    """Return the text of a file, and then of all that it imports from the folders `roots`, directly or not.

    Each key is the file's path relative to its root. With `only_package`, imports of other packages are not followed.
    """
    root_of = {main_file: roots[0]}
    sources = {}
    queue = [main_file]  # it grows during the loop
    for file in queue:
        text = _read_source(file)
        sources[str(file.relative_to(root_of[file]))] = text
        for level, name in imports_in(text):
            is_relative = level > 0
            package = name.partition(".")[0]
            if not is_relative and (package == "verl_ext" or only_package not in (None, package)):
                continue
            # As in Python, the first root that has the module wins. A relative import stays in its file's root.
            for root in [root_of[file]] if is_relative else roots:
                folder = file.parents[level - 1] if is_relative else root
                if found := [path for path in _module_files(folder, name) if path.is_relative_to(root)]:
                    new_files = [path for path in found if path not in root_of]
                    root_of |= dict.fromkeys(new_files, root)
                    queue += new_files
                    break
    return sources


def read_installed(module: str) -> dict[str, str]:
    """Return the text of an importable module, and of all that it imports from its own package."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        raise UserError(f"There is no module '{module}'. Install it on every node, or give the path of a file.")
    if not (spec.origin or "").endswith(".py"):  # a compiled module has no text, so its name stands for it
        return {module: repr(module)}
    file = Path(str(spec.origin))
    module_path = file.parent if file.stem == "__init__" else file
    root = module_path.parents[module.count(".")]  # the folder that holds the top-level package
    return read_with_imports(file, [root], only_package=module.partition(".")[0])


def _module_files(folder: Path, name: str) -> list[Path]:
    """Return the files in `folder` that importing the dotted name runs, each package's `__init__.py` included."""
    files = []
    for part in name.split("."):
        folder /= part
        files += [folder / "__init__.py", folder.with_suffix(".py")]
    return [file for file in files if file.is_file()]


def _read_source(file: Path) -> str:
    try:
        text = importlib.util.decode_source(file.read_bytes())
        ast.parse(text, str(file))
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Give the path of a Python file.") from None
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file} is not valid Python: {error}") from None
    return text
