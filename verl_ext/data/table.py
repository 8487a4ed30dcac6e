"""The rows of one file or data set, kept in Arrow until they are drawn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BATCH_ROWS = 32768
"""The rows that are hashed or checked at once. Fingerprints depend on it, so it must not change."""
MAX_ROW_BYTES = 16 * 2**20
MAX_DEPTH = 32
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB. Shorten or remove it."
TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH} levels. Flatten them."
BLANKS = r"\s\pZ\x00\x0b\x1c-\x1f\x85"
"""For a character class in Arrow's patterns: all that Python strips as space, and NUL."""


class SuspectCell(NamedTuple):
    """A workbook's cell that may not hold what its author typed, which its text alone would not show."""

    kind: Literal["error", "formula", "date", "rounded"]
    """`formula` means a formula that was saved without its result."""
    text: str


@dataclass(frozen=True)
class Table:
    """Rows in columns, with the place of each row in its file for error messages."""

    name: str
    arrow: pa.Table
    lines: Sequence[int] | None = None
    """The line of the file on which each row starts. None if the format has no lines."""
    unit: str = "line"
    """What messages call the entries of `lines`: a spreadsheet has rows."""
    suspect_cells: dict[tuple[int, str], SuspectCell] = field(default_factory=dict)
    """By line and column. A row that holds only errors is read as blank, so it is recorded here alone."""
    class_columns: tuple[str, ...] = ()
    """The columns whose numbers stand for names, as the file's metadata says of a `datasets.ClassLabel`."""
    is_json: ClassVar[bool] = False
    """True for a `JsonTable`, which stores its rows as JSON text."""

    def __len__(self) -> int:
        return self.arrow.num_rows

    @property
    def columns(self) -> list[str]:
        return self.arrow.column_names

    @property
    def is_grid(self) -> bool:
        """True if the table was read from a CSV file or a workbook, so that every cell is text."""
        return bool(self.lines) and not self.is_json

    def line(self, index: int) -> int:
        return self.lines[index] if self.lines else index + 1

    def where(self, index: int) -> str:
        """Name a row's place for a message, as in `a.csv, line 3`."""
        return f"{self.name}, {self.unit if self.lines else 'row'} {self.line(index)}"

    def suspects(self, column: str, kind: str) -> dict[int, str]:
        """Return the texts of a column's suspect cells of one kind, by line."""
        cells = self.suspect_cells.items()
        return {line: cell.text for (line, name), cell in cells if (name, cell.kind) == (column, kind)}

    def row(self, index: int) -> dict[str, Any]:
        return self.arrow.slice(index, 1).to_pylist()[0]

    def without(self, columns: Sequence[str]) -> "Table":
        return replace(self, arrow=self.arrow.drop_columns([name for name in columns if name in self.columns]))

    def pieces(self, column: str) -> Iterator[pa.Array]:
        """Yield a column as it lies in memory. Unlike `batches`, this copies nothing, which matters for images."""
        return iter(self.arrow[column].chunks)

    def batches(self, column: str) -> Iterator[pa.Array]:
        """Yield a column in pieces of `BATCH_ROWS`, whatever chunks the file was written in."""
        return (self._batch(column, start) for start in range(0, len(self), BATCH_ROWS))

    def batch_values(self, column: str, number: int, offsets: np.ndarray | None = None) -> list[Any]:
        """Return the Python values of a column in batch `number`: all of them, or those at the given offsets."""
        cells = self._batch(column, number * BATCH_ROWS)
        return (cells if offsets is None else cells.take(offsets)).to_pylist()

    def _batch(self, column: str, start: int) -> pa.Array:
        pieces = self.arrow[column].slice(start, BATCH_ROWS)
        cells = pieces.chunk(0) if pieces.num_chunks == 1 else pieces.combine_chunks()
        return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def mixed_array(members: list[pa.Array]) -> pa.Array:
    """Combine arrays of different types into one column. Each member has the cells of its type, and nulls elsewhere.

    Arrow's union type would be the natural choice, but flattening a struct with nulls and a union aborts the process.
    """
    fields = [pa.field(str(number), member.type, metadata={"mixed": ""}) for number, member in enumerate(members)]
    return pa.StructArray.from_arrays(members, fields=fields)


def split_by_type(cells: pa.Array) -> list[pa.Array]:
    """Undo `mixed_array`: return one array for each type. An ordinary array is returned as the only one."""
    is_mixed = pa.types.is_struct(cells.type) and any(b"mixed" in (field.metadata or {}) for field in cells.type)
    return cells.flatten() if is_mixed else [cells]


def contains(cells: pa.Array, pattern: str) -> np.ndarray:
    """Say for each text whether the regular expression occurs in it. A null never matches."""
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def count_matches(cells: pa.Array, pattern: str) -> int:
    """Count the cells that are text in which the regular expression occurs."""
    return pc.match_substring_regex(cells, pattern).true_count if is_text(cells.type) else 0


def full_matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Say for each text whether the regular expression matches all of it, apart from the space around it."""
    return contains(cells, rf"^\s*(?:{pattern})\s*$")
