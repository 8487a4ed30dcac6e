"""Finding and building the tool classes that verl's tool config lists."""

from dataclasses import dataclass
from typing import Any

from verl_ext.compat.verl.names import verl_stand_ins
from verl_ext.compat.verl.tool_config import ToolEntry, read_tool_config
from verl_ext.core.errors import UserError
from verl_ext.user_code.files import PACKAGE, UserFile
from verl_ext.user_code.tracebacks import describe


@dataclass(frozen=True)
class ToolClass:
    """An entry of the tool config, together with the source of its class."""

    code: UserFile
    entry: ToolEntry

    def build(self) -> Any:
        """Load the class and make an instance. Call this within `verl_stand_ins`."""
        tool_class = self.code.load()
        try:
            return self.entry.instantiate(tool_class)
        except Exception as error:
            raise UserError(f"Building the tool {self.code} failed:\n{describe(error)}") from None


def read_tool_classes(path: str) -> tuple[ToolClass, ...]:
    return tuple(ToolClass(_read_class(entry), entry) for entry in read_tool_config(path))


def _read_class(entry: ToolEntry) -> UserFile:
    """A top-level file is sent to every node.

    A module inside a package may import from the rest of it, so it is imported by name where that works.
    """
    file = entry.find_file()
    try:
        with verl_stand_ins():
            return UserFile.read(file if file and "." not in entry.module else PACKAGE + entry.module, entry.class_name)
    except UserError as error:
        if not file:
            raise UserError(f"{entry.config_file}: {error} {entry.advice_if_missing}") from None
        return UserFile.read(file, entry.class_name)
