"""Importing a user's files from their text, since a worker's node may not have them on disk.

The files become the modules of a package of their own, so that two rewards can each have a `utils.py`. Their
`__file__` stays the path that they had on the driver.
"""

import builtins
import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from verl_ext.user_code.digests import json_digest

PACKAGE_PREFIX = "_user_"


def import_sources(main_file: Path, sources: dict[str, str]) -> ModuleType:
    """Import the first of `sources`, which maps paths relative to the folder of `main_file` to their text."""
    package = PACKAGE_PREFIX + json_digest([str(main_file), sources])[:16]
    importer = _SourceImporter(package, main_file.parent, sources)
    if package not in sys.modules:
        sys.meta_path.insert(0, importer)
    return importlib.import_module(importer.main_module)


class _SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Finds and loads the modules of one such package."""

    def __init__(self, package: str, folder: Path, sources: dict[str, str]) -> None:
        self._package = package
        texts = {Path(file): text for file, text in sources.items()}
        self.main_module = self._module_name(next(iter(texts)))
        # Every folder is a package, whether or not it has an `__init__.py`.
        empty_inits = [(parent / "__init__.py", "") for file in texts for parent in file.parents]
        self._modules = {
            self._module_name(file): (folder / file, text) for file, text in [*empty_inits, *texts.items()]
        }

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in self._modules else None

    def get_filename(self, name: str) -> str:
        return str(self._modules[name][0])

    def get_source(self, name: str) -> str:
        return self._modules[name][1]

    def get_code(self, name: str) -> CodeType:
        return compile(self.get_source(name), self.get_filename(name), "exec")

    def get_data(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def exec_module(self, module: ModuleType) -> None:
        # The module gets its own `__import__`, so that only the user's import statements are redirected.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        super().exec_module(module)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """Turn `import utils` into `from . import utils` where `utils` is one of the user's files."""
        top_module = f"{self._package}.{name.partition('.')[0]}"
        # The main file is exempt: if it is named math.py, its `import math` means the standard library's.
        if level == 0 and top_module in self._modules and top_module != self.main_module:
            globals, level = {"__package__": self._package}, 1
        return builtins.__import__(name, globals, locals, fromlist, level)

    def _module_name(self, file: Path) -> str:
        return ".".join([self._package, *file.parent.parts, file.stem.replace(".", "_")]).removesuffix(".__init__")
