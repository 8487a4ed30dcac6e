"""Finding and building the tool classes that verl's tool config lists."""

from dataclasses import dataclass
from typing import Any

from verl_ext.compat.verl.names import verl_stand_ins
from verl_ext.compat.verl.tool_config import ToolEntry, read_tool_config
from verl_ext.core.errors import UserError
from verl_ext.user_code.files import PACKAGE_SCHEME, UserFile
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
    """Read the source of an entry's class.

    A top-level module (`my_tools.Search`) is read as a file, whose text is sent to every node. A module in a package
    (`pkg.tools.Search`) may need the rest of that package, so it is imported by name, and read as a file if that fails.
    """
    file = entry.find_file()
    is_top_level = "." not in entry.module
    try:
        with verl_stand_ins():
            return UserFile.read(file if file and is_top_level else PACKAGE_SCHEME + entry.module, entry.class_name)
    except UserError as error:
        if not file:
            raise UserError(f"{entry.config_file}: {error} {entry.advice_if_missing}") from None
        return UserFile.read(file, entry.class_name)
