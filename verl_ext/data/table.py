"""The rows of one file, kept in Arrow until they are drawn."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BATCH_ROWS = 32768
MAX_ROW_BYTES = 16 * 2**20
MAX_DEPTH = 32
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB. Shorten or remove it."
TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH} levels. Flatten them."


@dataclass(frozen=True)
class Table:
    name: str
    arrow: pa.Table
    lines: Sequence[int] | None = None
    """The line of the file on which each row starts."""
    encoded: bool = False
    """Cells hold JSON text, since a JSON column need not have one type. Null means that the key was absent."""

    def __len__(self) -> int:
        return self.arrow.num_rows

    def where(self, index: int) -> str:
        return f"{self.name}, line {self.lines[index]}" if self.lines else f"{self.name}, row {index + 1}"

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

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for column in sorted(self.arrow.column_names):
            digest.update(column.encode())
            for cells in self.batches(column):
                for piece in _content(cells):
                    digest.update(piece)
        return digest.digest()


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def _content(cells: pa.Array) -> Iterator[Any]:
    """Bytes that follow from the values alone; Arrow's own buffers also hold padding and offsets."""
    yield cells.is_valid().to_numpy(zero_copy_only=False).tobytes()
    cells = cells.drop_null() if cells.null_count else cells
    if not len(cells):
        return
    if pa.types.is_struct(cells.type):
        for field, child in zip(cells.type, cells.flatten(), strict=True):
            yield field.name.encode()
            yield from _content(child)
    elif is_list(cells.type):
        yield pc.list_value_length(cells).to_numpy().astype(np.int64).tobytes()
        yield from _content(cells.flatten())
    elif is_text(cells.type):
        cells = cells.cast(pa.large_string())
        yield pc.binary_length(cells).to_numpy().tobytes()
        whole = pa.LargeListArray.from_arrays([0, len(cells)], cells)
        yield pc.binary_join(whole, pa.scalar("", cells.type))[0].as_buffer()
    elif pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        yield cells.to_numpy().tobytes()
    else:
        yield repr(cells.to_pylist()).encode()
