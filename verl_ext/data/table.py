"""The rows of one file, kept in Arrow until they are drawn."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BATCH_ROWS = 32768
MAX_ROW_BYTES = 16 * 2**20
MAX_DEPTH = 32
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB. Shorten or remove it."
TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH} levels. Flatten them."


class OddCell(NamedTuple):
    """What a workbook says of a cell, and the cell's text in the table does not."""

    kind: Literal["error", "formula", "date", "rounded"]
    """A `formula` is one without a result."""
    text: str


@dataclass(frozen=True)
class Table:
    """The rows of one file, with the place of each for messages."""

    name: str
    arrow: pa.Table
    lines: Sequence[int] | None = None
    """The line of the file on which each row starts."""
    encoded: bool = False
    """Cells hold JSON text, since a JSON column need not have one type. Null means that the key was absent."""
    unit: str = "line"
    """What `lines` counts: a spreadsheet has rows."""
    odd_cells: dict[tuple[int, str], OddCell] = field(default_factory=dict)
    """By line and column. A row of nothing but errors counts as blank, and is only here."""

    def __len__(self) -> int:
        return self.arrow.num_rows

    @property
    def is_grid(self) -> bool:
        """Whether it was read from a CSV file or a workbook, so that every cell is text."""
        return bool(self.lines) and not self.encoded

    @property
    def columns(self) -> list[str]:
        return self.arrow.column_names

    def batch_values(self, column: str, number: int) -> list[Any]:
        """Return the Python values of one of the column's batches."""
        return self.values(self.arrow[column].slice(number * BATCH_ROWS, BATCH_ROWS))

    def line(self, index: int) -> int:
        return self.lines[index] if self.lines else index + 1

    def where(self, index: int) -> str:
        return f"{self.name}, {self.unit if self.lines else 'row'} {self.line(index)}"

    def odd(self, column: str, kind: str) -> dict[int, str]:
        """By line, the texts of a column's odd cells of one kind."""
        return {line: cell.text for (line, name), cell in self.odd_cells.items() if (name, cell.kind) == (column, kind)}

    def row(self, index: int) -> dict[str, Any]:
        row = self.arrow.slice(index, 1).to_pylist()[0]
        return {key: json.loads(cell) for key, cell in row.items() if cell is not None} if self.encoded else row

    def values(self, cells: pa.Array) -> list[Any]:
        return [cell and json.loads(cell) for cell in cells.to_pylist()] if self.encoded else cells.to_pylist()

    def batches(self, column: str) -> Iterator[pa.Array]:
        """A column in pieces whose bounds do not depend on how the file was written."""
        for start in range(0, len(self), BATCH_ROWS):
            cells = self.arrow[column].slice(start, BATCH_ROWS).combine_chunks()
            yield cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


class Turns(NamedTuple):
    contents: pa.Array
    """For each row, the list of its messages' texts."""
    last_roles: list[str]
    """The roles with which any row ends."""


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def matches(cells: pa.Array, pattern: str) -> int:
    """How many cells are text in which the pattern occurs."""
    return pc.match_substring_regex(cells, pattern).true_count if is_text(cells.type) else 0


def full_matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    """For each text, whether the pattern is all of it but the space around it."""
    return pc.match_substring_regex(cells, rf"^\s*(?:{pattern})\s*$").to_numpy()


def is_filled(cells: pa.Array) -> bool:
    return matches(cells, r"\S") == len(cells)


def turns_of(cells: pa.Array) -> Turns | None:
    """The conversations of a batch, if each has messages and each of those has a role and a content of text."""
    if not (is_list(cells.type) and pa.types.is_struct(kind := cells.type.value_type)):
        return None
    counts = pc.list_value_length(cells).fill_null(0).to_numpy()
    if not ({*kind.names} >= {"role", "content"} and counts.all()):
        return None
    roles, contents = (pc.struct_field(cells.flatten(), name) for name in ("role", "content"))
    if not (is_filled(roles) and is_filled(contents)):
        return None
    ends = counts.cumsum()
    lists = pa.LargeListArray.from_arrays(np.append(0, ends), contents.cast(pa.large_string()))
    return Turns(lists, roles.take(ends - 1).unique().to_pylist())
