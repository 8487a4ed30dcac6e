"""A user's function, read on the driver and loadable on nodes that do not share its disk."""

import ast
import builtins
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import json
import sys
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from verl_ext.core.errors import UserError
from verl_ext.core.text import safe_message
from verl_ext.user_code.reads import recording_reads
from verl_ext.user_code.source import INSTALLED, imports_in, meaning

PACKAGE = "pkg://"
_PRIVATE_PACKAGE = "_user_"


@dataclass(frozen=True)
class UserFile:
    path: str
    """An absolute file name, or `pkg://module`, which every node must have installed."""
    name: str
    sources: dict[str, str]
    """By relative path, the text of the file and then of the modules beside it that it imports."""
    digest: str
    """Follows what the code does, and not its comments, layout or place."""

    @classmethod
    def read(cls, path: str, name: str) -> "UserFile":
        if path.startswith(PACKAGE):
            module = path.removeprefix(PACKAGE).replace("/", ".")
            path, sources = PACKAGE + module, _installed_sources(module)
            texts = list(sources.values())
        else:
            file = Path(path.removeprefix("file://")).expanduser().absolute()
            path, sources = str(file), _with_imports(file, [file.parent])
            texts = list(_with_imports(file, [file.parent, Path.cwd()]).values())  # `python -m` imports from there too
        return cls(path, name, sources, _hash([name, sorted(map(meaning, texts))]))

    @property
    def digest_with_secrets(self) -> str:
        """Unlike an object's, a file's digest never followed the values of variables."""
        return self.digest

    @property
    def format_1_digest(self) -> str:
        """What checkpoints of format 1 recorded: the plain text of the file, and of single modules beside it."""
        files = [next(iter(self.sources))]
        for file in files if not self.path.startswith(PACKAGE) else ():
            for node in ast.walk(ast.parse(self.sources[file])):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    modules = [module] if (module := getattr(node, "module", None)) else [a.name for a in node.names]
                    beside = dict.fromkeys(f"{module.partition('.')[0]}.py" for module in modules)
                    files += [name for name in beside if name in self.sources and name not in files]
        return _hash([self.name, [self.sources[file] for file in files]])

    @property
    def imports_verl(self) -> bool:
        return any(name.startswith("verl.") for text in self.sources.values() for _, name in imports_in(text))

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"

    def module(self) -> ModuleType:
        try:
            imported = {name.partition(".")[0] for text in self.sources.values() for _, name in imports_in(text)}
            if "torch" in imported and importlib.util.find_spec("torch"):
                importlib.import_module("torch")  # imported inside the function, it would miss the first seeding
            with recording_reads(self.path):
                if self.path.startswith(PACKAGE):
                    return importlib.import_module(self.path.removeprefix(PACKAGE))
                return _SentFiles(Path(self.path), self.sources).import_main()
        except (Exception, SystemExit) as error:
            raise UserError(f"Loading {self.path} failed:\n{describe(error)}") from None

    def load(self) -> Callable[..., Any]:
        function = getattr(module := self.module(), self.name, None)
        if not callable(function):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise UserError(f"{self.path} has no function '{self.name}'. Name one of: {', '.join(own) or '(none)'}.")
        return function


class _SentFiles(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Offers the files to Python's importer as a private package, so that two users' `utils.py` never meet."""

    def __init__(self, main: Path, sources: dict[str, str]) -> None:
        self._package, self._folder = f"{_PRIVATE_PACKAGE}{_hash([str(main), sources])[:16]}", main.parent
        self._texts = {str(main.parent / file): text for file, text in sources.items()}
        self._files = {self._module_name(Path(file)): str(main.parent / file) for file in sources}

    def import_main(self) -> ModuleType:
        if self._package not in sys.modules:
            sys.meta_path.insert(0, self)
        return importlib.import_module(next(iter(self._files)))

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name in self._files:
            return importlib.util.spec_from_loader(name, self)
        if not self._holds(name):
            return None
        folder = importlib.machinery.ModuleSpec(name, None, is_package=True)
        folder.submodule_search_locations = [str(self._folder.joinpath(*name.split(".")[1:]))]
        return folder

    def get_filename(self, name: str) -> str:
        return self._files[name]

    def get_data(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def get_source(self, name: str) -> str:
        return self._texts[self._files[name]]

    def get_code(self, name: str) -> CodeType:
        return compile(self.get_source(name), self._files[name], "exec")

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        super().exec_module(module)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = f"{self._package}.{name.partition('.')[0]}"
        if not level and self._holds(top) and top != next(iter(self._files)):  # a math.py may import math
            globals, level = {"__package__": self._package}, 1
        return builtins.__import__(name, globals, locals, fromlist, level)

    def _holds(self, name: str) -> bool:
        return any(f"{module}.".startswith(f"{name}.") for module in self._files)

    def _module_name(self, file: Path) -> str:
        parts = [*file.parent.parts, file.stem.replace(".", "_")]
        return ".".join([self._package, *parts]).removesuffix(".__init__")


def forget_modules(kept: Collection[str], packages: Collection[str]) -> None:
    """Have the user's modules run again at their next import. `packages` are installed ones that count as theirs."""
    for name in sys.modules.keys() - kept:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
        is_users = file.endswith(".py") and not file.startswith(INSTALLED) and not name.startswith("verl_ext")
        if is_users or name.startswith(_PRIVATE_PACKAGE) or name in packages:
            del sys.modules[name]


def describe(error: BaseException) -> str:
    """The traceback of an error in user code, without the frames that only lead there."""
    summary = traceback.TracebackException.from_exception(error)
    plumbing = str(Path(__file__).parents[1]), str(Path(importlib.__file__).parent), "<frozen importlib"
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(plumbing)]
    return safe_message("".join(summary.format()).rstrip())


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _read_source(file: Path) -> str:
    try:
        text = importlib.util.decode_source(file.read_bytes())
        ast.parse(text, str(file))
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Give the path of a Python file.") from None
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file} is not valid Python: {error}") from None
    return text


def _installed_sources(module: str) -> dict[str, str]:
    """The module, and what it imports of its own package."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        raise UserError(f"There is no module '{module}'. Install it on every node, or give the path of a file.")
    if not (spec.origin or "").endswith(".py"):
        return {module: repr(module)}
    file = Path(str(spec.origin))
    root = file.parents[module.count(".") + (file.stem == "__init__")]
    return _with_imports(file, [root], only=module.partition(".")[0])


def _with_imports(main: Path, roots: list[Path], only: str | None = None) -> dict[str, str]:
    """The text of a file and of all that it imports from these folders, by relative path."""
    found, sources = [(roots[0], main)], {}
    for root, file in found:
        sources[str(file.relative_to(root))] = text = _read_source(file)
        for level, name in imports_in(text):
            parts = name.split(".")
            if not level and (parts[0] == "verl_ext" or only not in (None, parts[0])):
                continue
            for home, start in [(root, file.parents[level - 1])] if level else zip(roots, roots, strict=True):
                places = [start.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
                files = [own for place in places for own in (place / "__init__.py", place.with_suffix(".py"))]
                if files := [own for own in files if own.is_file() and own.is_relative_to(home)]:
                    found += [(home, own) for own in files if all(own != seen for _, seen in found)]
                    break
    return sources
