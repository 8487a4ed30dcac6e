"""A user's own primary config, as verl's scripts name one: `--config-path DIR --config-name NAME`.

Such a file extends `ppo_trainer`, and points Hydra at verl's folder of configs. Ours has to take that folder's place.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Quote, QuotedString

from verl_ext.config.keys import flatten
from verl_ext.config.loading import CONFIG_DIR
from verl_ext.core.errors import UserError

_VERL_BASES = ("ppo_trainer", "ppo_megatron_trainer")
_VERLS_FOLDER = re.compile(r"\bverl[./]trainer[./]config/?$")
"""Matches `file://verl/trainer/config` and `pkg://verl.trainer.config`."""


@dataclass(frozen=True)
class UserConfig:
    """The values of `--config-name`, `--config-path` and `--config-dir`."""

    name: str
    path: str | None
    extra_folder: str | None

    def hydra_flags(self) -> list[str]:
        """Return those flags as Hydra should get them."""
        flags = {"--config-name": self.name, "--config-dir": self.extra_folder}
        if folder := self._folder():
            # Hydra searches `--config-path` before our folder, and `--config-dir` after it.
            comes_after_ours = _VERLS_FOLDER.search(str(folder)) and not self.extra_folder
            flags["--config-dir" if comes_after_ours else "--config-path"] = str(folder)
        return [f"{flag}={value}" for flag, value in flags.items() if value]

    def hydra_overrides(self) -> list[str]:
        """Return the override that gives the file's own search path, with our folder in place of verl's."""
        given = flatten(self._read(self.name)).get("hydra.searchpath") or []
        kept = [str(entry) for entry in given if not _VERLS_FOLDER.search(str(entry))]
        if not self.path and kept == given:
            return []
        entries = [QuotedString(entry, Quote.single).with_quotes() for entry in (f"file://{CONFIG_DIR}", *kept)]
        return [f"hydra.searchpath=[{','.join(entries)}]"]

    def keys_over_verls_defaults(self) -> set[str]:
        """Return the keys that the file sets, and the user's files that it extends, if they lead to `ppo_trainer`."""
        names, keys = [self.name], set[str]()
        for name in names:  # the list grows during the loop
            if Path(name).stem not in _VERL_BASES:
                content = self._read(name)
                extended = content.get("defaults") or ()
                names += [entry for entry in extended if isinstance(entry, str) and entry not in names]
                keys |= flatten(content).keys()
        return keys if any(Path(name).stem in _VERL_BASES for name in names) else set()

    def _folder(self) -> Path | None:
        if not self.path:
            return None
        if (folder := Path(self.path).expanduser().absolute()).is_dir():
            return folder
        if Path(self.name).stem in _VERL_BASES:  # `--config-path=config` is relative to verl's own script
            return None
        raise UserError(f"--config-path: there is no folder {folder}. Give the one that holds {self.name}.")

    def _read(self, name: str) -> dict[str, Any]:
        """Return the content of one of the user's files. If there is none by that name, Hydra will say so."""
        for folder in filter(None, [self._folder(), self.extra_folder]):
            if (file := Path(folder, name.lstrip("/").removesuffix(".yaml") + ".yaml")).is_file():
                content = yaml.safe_load(file.read_bytes())
                return content if isinstance(content, dict) else {}
        return {}
