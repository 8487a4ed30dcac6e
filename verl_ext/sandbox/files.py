"""What a local program may read: the system's programs and libraries, Python's, and a few installed packages.

Other packages stay hidden, since they may hold the user's own code or a data set with its tests.
"""

import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from verl_ext.core.errors import UserError

USUAL_PACKAGES = ("numpy", "scipy", "sympy", "pandas", "sortedcontainers")
"""Programs may import those of these that are installed."""
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/usr/share/zoneinfo")
DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


@dataclass(frozen=True)
class VisibleFiles:
    """The paths that a program may read: all in `system` except what is in `hidden`, and all in `packages`."""

    python: Path
    """The interpreter itself, outside any virtual environment."""
    system: list[Path]
    hidden: list[Path]
    packages: list[Path]

    @classmethod
    def find(cls, extra_packages: Iterable[str]) -> "VisibleFiles":
        python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
        stdlib = Path(sysconfig.get_path("stdlib")).resolve()
        system = [path for path in map(Path, _SYSTEM) if path.exists()]
        for path in (python, stdlib.parent, Path(sys.base_prefix, "lib").resolve()):  # `lib` has a conda's libraries
            if path.exists() and not any(map(path.is_relative_to, system)):
                system.append(path)
        private = {*map(Path, site.getsitepackages([sys.prefix, sys.base_prefix])), Path.cwd()}
        private |= {path for folder in system for path in folder.glob("python*/*-packages")}
        private = {path.resolve() for path in private if path.is_dir()}
        hidden = [path for path in sorted(private) if any(folder in path.parents for folder in system)]
        return cls(python, system, hidden, sorted(_package_paths(extra_packages)))

    @property
    def import_path(self) -> list[Path]:
        return sorted({path.parent for path in self.packages})

    def without_hidden(self) -> list[Path]:
        """Return the same as plain paths, for Landlock, which can allow a folder but not deny a part of it."""
        return [*self._around_hidden(self.system), *self.packages]

    def _around_hidden(self, paths: Iterable[Path]) -> Iterator[Path]:
        for path in paths:
            if path.is_symlink() or path in self.hidden:  # a link needs no rule, since its target decides
                continue
            if any(path in hidden.parents for hidden in self.hidden):
                yield from self._around_hidden(path.iterdir())
            else:
                yield path


def _package_paths(extra_packages: Iterable[str]) -> set[Path]:
    """Return the top-level files and folders of the packages, and of those that they require."""
    required = list(extra_packages)
    names = [*required, *USUAL_PACKAGES]
    paths: set[Path] = set()
    for name in names:  # the list grows during the loop
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            if name in required:
                raise UserError(f"The sandbox is to offer the package '{name}', which is not installed.") from None
            continue
        folder = Path(str(distribution.locate_file(""))).resolve()
        paths |= {folder / entry for entry in _top_level_entries(distribution) if (folder / entry).exists()}
        for requirement in distribution.requires or ():
            dependency = re.split(r"[^\w.-]", requirement)[0]  # "mpmath" of "mpmath<1.4,>=1.1.0"
            if "extra" not in requirement.partition(";")[2] and dependency not in names:
                names.append(dependency)
    return paths


def _top_level_entries(distribution: metadata.Distribution) -> set[str]:
    # `distribution.files` takes a tenth of a second for a large package, so the record is read as text.
    lines = (distribution.read_text("RECORD") or "").splitlines()
    entries = {line.partition(",")[0].partition(os.sep)[0] for line in lines} or {distribution.name}
    return entries - {"", "..", "__pycache__"}
