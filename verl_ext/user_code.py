"""A user's function, read on the driver and loadable on nodes that do not share its disk."""

import ast
import builtins
import hashlib
import importlib
import importlib.util
import json
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from verl_ext.errors import UserError

PACKAGE = "pkg://"


@dataclass(frozen=True)
class UserCode:
    path: str
    """An absolute file name, or `pkg://module`, which every node must have installed."""
    name: str
    sources: tuple[tuple[str, str], ...]
    """(module, text) of the file and then of the siblings that it imports."""

    @classmethod
    def parse(cls, reference: str) -> "UserCode":
        path, _, name = reference.rpartition(":")
        if not path or not name.isidentifier():
            raise UserError(f"'{reference}' names no function. Write file.py:function or pkg://module:function.")
        return cls.read(path, name)

    @classmethod
    def read(cls, path: str, name: str) -> "UserCode":
        if path.startswith(PACKAGE):
            module = path.removeprefix(PACKAGE).replace("/", ".")
            return cls(PACKAGE + module, name, ((module, _installed_source(module)),))
        file = Path(path.removeprefix("file://")).expanduser().absolute()
        sources: dict[str, str] = {}
        files = [file]
        for current in files:
            sources[current.stem] = text = _read_source(current)
            siblings = (file.with_name(f"{module}.py") for module in _imports(text))
            files.extend(sibling for sibling in siblings if sibling not in files and sibling.is_file())
        return cls(str(file), name, tuple(sources.items()))

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.name, [text for _, text in self.sources]]).encode()).hexdigest()

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"

    def load(self) -> Callable[..., Any]:
        main = self.sources[0][0]
        try:
            if any("torch" in _imports(text) for _, text in self.sources) and importlib.util.find_spec("torch"):
                importlib.import_module("torch")  # imported inside the function, it would miss the first seeding
            module = importlib.import_module(main) if self.path.startswith(PACKAGE) else self._module(main)
        except (Exception, SystemExit) as error:
            raise UserError(f"Loading {self.path} failed:\n{describe(error)}") from None
        function = getattr(module, self.name, None)
        if not callable(function):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise UserError(f"{self.path} has no function '{self.name}'. Name one of: {', '.join(own) or '(none)'}.")
        return function

    def _module(self, name: str) -> ModuleType:
        # A private name, so that two users' `utils.py` meet neither each other nor an installed package.
        private = f"_user_{self.digest[:16]}_{name}"
        if private not in sys.modules:
            text, file = dict(self.sources)[name], str(Path(self.path).with_stem(name))
            module = sys.modules[private] = ModuleType(private)
            vars(module).update(__file__=file, __builtins__=vars(builtins) | {"__import__": self._import})
            linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
            try:
                exec(compile(text, file, "exec"), vars(module))
            except BaseException:
                del sys.modules[private]
                raise
        return sys.modules[private]

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        siblings = dict(self.sources[1:])
        if name in siblings:
            return self._module(name)
        if level == 1 and not name:
            folder = ModuleType(str(Path(self.path).parent))
            vars(folder).update({item: self._module(item) for item in fromlist if item in siblings})
            return folder
        return builtins.__import__(name, globals, locals, fromlist, level)


def describe(error: BaseException) -> str:
    """The traceback of an error in user code, from the first frame that is not ours."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("verl_ext.", "__main__")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _read_source(file: Path) -> str:
    try:
        text = importlib.util.decode_source(file.read_bytes())
        ast.parse(text, str(file))
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Give the path of a Python file.") from None
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file} is not valid Python: {error}") from None
    return text


def _installed_source(module: str) -> str:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        raise UserError(f"There is no module '{module}'. Install it on every node, or give the path of a file.")
    return _read_source(Path(spec.origin)) if spec.origin and spec.origin.endswith(".py") else repr(module)


def _imports(text: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.name.partition(".")[0] for alias in node.names)
