"""`TaskSource`, the interface between the places that tasks come from and the rest of the run."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from verl_ext.config.schema.data import Generator
from verl_ext.data.digest import table_digest
from verl_ext.data.image_cells import Folder
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.table import Table

EXAMINED_ROWS = 10_000
"""How many rows of a generator are made at start-up, to be checked and hashed."""


@dataclass(frozen=True)
class SourceContext:
    """What a source may need while it is opened, and where it reports back."""

    headings: Collection[str] = ()
    """The column names that the run knows, by which a reader finds the header of a table."""
    notes: list[str] = field(default_factory=list)
    """Remarks for the user, to which a source may add."""
    revisions: dict[str, str] = field(default_factory=dict)
    """By hub data set, the commit to read. A source adds those that it resolves, and a resume passes them back."""
    generators: Mapping[str, Generator] = field(default_factory=dict)
    """By name, the settings of reasoning-gym's generators."""


class TaskSource(ABC):
    """A numbered collection of tasks: it has a length, the row of task number i, and a fingerprint.

    A row is a dict, as a data file would hold it; templates and the tokenizer are applied later. A generator needs
    only the two abstract methods. Its `row` must depend on nothing but the index, and all its rows must have the same
    `data_source` if there are more than `EXAMINED_ROWS`.

    >>> class Squares(TaskSource):
    ...     def __len__(self):
    ...         return 10**6
    ...
    ...     def row(self, index):
    ...         return {"question": f"What is {index} squared?", "answer": str(index**2)}
    >>> Squares("squares").row(12)["answer"]
    '144'
    """

    folder = Folder()
    """Where the paths of its images start."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def row(self, index: int) -> dict[str, Any]:
        """Return task number `index`, as a new dict that the caller may change."""

    def fingerprint(self, roles: ColumnRoles | None) -> bytes:
        """Return bytes that change when the tasks do, so that a resume can tell. `roles` is as in `table_digest`."""
        digest = table_digest(self.table, roles)
        return digest if len(self) == len(self.table) else b"%b of %d" % (digest, len(self))

    @cached_property
    def table(self) -> Table:
        """The rows that start-up examines: all that are stored, or the first of a generator."""
        rows = list(map(self.row, range(min(len(self), EXAMINED_ROWS))))
        return Table(self.name, pa.Table.from_struct_array(pa.array(rows)))


class StoredSource(TaskSource):
    """Tasks whose rows are all in memory: a file, an object from Python, or a split of a hub data set."""

    def __init__(self, table: Table, folder: Folder = TaskSource.folder) -> None:
        super().__init__(table.name)
        self.table, self.folder = table, folder

    def __len__(self) -> int:
        return len(self.table)

    def row(self, index: int) -> dict[str, Any]:
        return self.table.row(index)
