"""verl's YAML list of tool classes."""

import importlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from verl_ext.compat.verl.names import verl_names
from verl_ext.core.errors import UserError
from verl_ext.core.redaction import remember, variable_reference
from verl_ext.user_code.files import PACKAGE, UserFile, describe


@dataclass(frozen=True)
class ToolClass:
    code: UserFile
    config: dict[str, Any]
    schema: dict[str, Any] | None

    def build(self) -> Any:
        """Call this within `verl_names`."""
        kind = self.code.load()
        try:
            schemas = importlib.import_module("verl.tools.schemas")
            schema = self.schema and schemas.OpenAIFunctionToolSchema.model_validate(self.schema)
            return kind(config=self.config, tool_schema=schema)
        except Exception as error:
            raise UserError(f"Building the tool {self.code} failed:\n{describe(error)}") from None


def read_tool_classes(path: str) -> tuple[ToolClass, ...]:
    file = Path(path).expanduser().absolute()
    try:
        written: Any = OmegaConf.to_container(loaded := OmegaConf.load(file))
        listing: Any = OmegaConf.to_container(loaded, resolve=True)
    except Exception as error:  # of the disk, of YAML or of an interpolation
        raise UserError(f"Cannot read the tool config {file}: {error}") from None
    entries = listing.get("tools") if isinstance(listing, dict) else None
    if not (entries and isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise UserError(f"{file} must hold a list `tools`, each with a class_name, a config and a tool_schema.")
    variables = [name for name in re.findall(r"oc\.env:\s*(\w+)", repr(written)) if name in os.environ]
    remember({os.environ[name]: variable_reference(name) for name in variables})
    return tuple(_tool_class(entry, file) for entry in entries)


def _tool_class(entry: dict[str, Any], file: Path) -> ToolClass:
    module, _, name = str(entry.get("class_name", "")).rpartition(".")
    config = entry.get("config") or {}
    if not module:
        raise UserError(f"{file}: each tool needs a class_name such as my_tools.Search.")
    if (kind := config.get("type", "native")) != "native":
        raise UserError(f"{file}: tools of the type '{kind}' are not supported. Call the server from a plain function.")
    # A file travels to every node. A module in a package may import from that, so it goes by name if it can.
    places = [folder.joinpath(*module.split(".")).with_suffix(".py") for folder in (file.parent, Path.cwd())]
    found = next((str(place) for place in places if place.is_file()), None)
    try:
        with verl_names():
            code = UserFile.read(found if found and "." not in module else PACKAGE + module, name)
    except UserError as error:
        if not found:
            advice = "verl no longer ships tools: copy its file" if module.startswith("verl.") else "Or put its file"
            raise UserError(f"{file}: {error} {advice} beside the YAML.") from None
        code = UserFile.read(found, name)
    return ToolClass(code, config, entry.get("tool_schema"))
