"""verl's tool config: the YAML list of tool classes that `multi_turn.tool_config_path` names."""

import importlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from verl_ext.core.errors import UserError
from verl_ext.core.redaction import remember, variable_reference


@dataclass(frozen=True)
class ToolEntry:
    """One entry of the list. Its `class_name: my_tools.Search` is split into `module` and `class_name`."""

    config_file: Path
    module: str
    class_name: str
    config: dict[str, Any]
    schema: dict[str, Any] | None

    def find_file(self) -> str | None:
        """Return the module's file, if it lies beside the YAML or in the working directory."""
        relative = Path(*self.module.split(".")).with_suffix(".py")
        candidates = self.config_file.parent / relative, Path.cwd() / relative
        return next((str(path) for path in candidates if path.is_file()), None)

    @property
    def advice_if_missing(self) -> str:
        advice = "verl no longer ships tools: copy its file" if self.module.startswith("verl.") else "Or put its file"
        return f"{advice} beside the YAML."

    def instantiate(self, tool_class: Any) -> Any:
        """Call the class as verl does. Either verl or its stand-ins must be importable."""
        schemas = importlib.import_module("verl.tools.schemas")
        schema = self.schema and schemas.OpenAIFunctionToolSchema.model_validate(self.schema)
        return tool_class(config=self.config, tool_schema=schema)


def read_tool_config(path: str) -> list[ToolEntry]:
    """Read and check the file. Values that it takes from environment variables count as secrets from then on."""
    file = Path(path).expanduser().absolute()
    try:
        loaded = OmegaConf.load(file)
        unresolved: Any = OmegaConf.to_container(loaded)
        resolved: Any = OmegaConf.to_container(loaded, resolve=True)
    except Exception as error:  # the disk, YAML and interpolation each raise their own kinds
        raise UserError(f"Cannot read the tool config {file}: {error}") from None
    entries = resolved.get("tools") if isinstance(resolved, dict) else None
    if not (entries and isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise UserError(f"{file} must hold a list `tools`, each with a class_name, a config and a tool_schema.")
    # The names in interpolations such as ${oc.env:API_KEY}
    variables = [name for name in re.findall(r"oc\.env:\s*(\w+)", repr(unresolved)) if name in os.environ]
    remember({os.environ[name]: variable_reference(name) for name in variables})
    return [_parse_entry(entry, file) for entry in entries]


def _parse_entry(entry: dict[str, Any], file: Path) -> ToolEntry:
    module, _, class_name = str(entry.get("class_name", "")).rpartition(".")
    config = entry.get("config") or {}
    if not module:
        raise UserError(f"{file}: each tool needs a class_name such as my_tools.Search.")
    if (kind := config.get("type", "native")) != "native":
        raise UserError(
            f"{file}: tools of the type '{kind}' are not supported here. For MCP, remove the entry and name its "
            "mcp_servers_config_path in actor_rollout_ref.rollout.agent.mcp_config."
        )
    return ToolEntry(file, module, class_name, config, entry.get("tool_schema"))
