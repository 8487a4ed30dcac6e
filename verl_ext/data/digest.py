"""A hash of what a table says, which does not depend on how it was written."""

import hashlib
import json
import pprint
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.data.cells import unpacked
from verl_ext.data.messages import SPELLED_OUT, conversation_in
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.table import Table, is_list, is_text, matches


def table_digest(table: Table, roles: ColumnRoles | None) -> bytes:
    """With roles, the objects that it reads out of text count as objects. A transform would see their spelling."""
    readers: dict[str | None, Callable[[Any], Any]] = {}
    if roles:
        readers = {roles.extra: unpacked, roles.answer if roles.answer_field else None: unpacked}
        readers = {column: read for column, read in readers.items() if column not in roles.shown}
        readers[roles.fields.get("prompt")] = conversation_in

    def pieces(column: str, cells: pa.Array) -> Iterator[Any]:
        read = readers.get(column)
        has_objects = matches(cells, r'^("\s*)?[\[{]') if table.encoded else read and matches(cells, SPELLED_OUT)
        if not has_objects:
            return content(cells, sort_fields=True)
        values = table.values(cells)
        if read and not table.encoded:
            with suppress(ValueError, TypeError, RecursionError):  # one call for the batch is several times quicker
                values, read = json.loads(f"[{','.join(values)}]"), None
        return iter([_valid(cells), _canonical(list(map(read, values)) if read else values)])

    return hash_columns(table, pieces)


def hash_columns(table: Table, pieces: Callable[[str, pa.Array], Iterator[Any]]) -> bytes:
    digest = hashlib.sha256()
    for column in sorted(table.arrow.column_names):
        digest.update(column.encode())
        for cells in table.batches(column):
            for piece in pieces(column, cells):
                digest.update(piece)
    return digest.digest()


def content(cells: pa.Array, sort_fields: bool) -> Iterator[Any]:
    """Bytes that follow from the values alone; Arrow's own buffers also hold padding and offsets."""
    yield _valid(cells)
    cells = cells.drop_null() if cells.null_count else cells
    if not len(cells):
        return
    if pa.types.is_struct(cells.type):
        fields = list(zip(cells.type.names, cells.flatten(), strict=True))
        for name, child in sorted(fields, key=lambda field: field[0]) if sort_fields else fields:
            yield name.encode()
            yield from content(child, sort_fields)
    elif is_list(cells.type):
        yield pc.list_value_length(cells).to_numpy().astype(np.int64).tobytes()
        yield from content(cells.flatten(), sort_fields)
    elif is_text(cells.type):
        cells = cells.cast(pa.large_string())
        yield pc.binary_length(cells).to_numpy().tobytes()
        whole = pa.LargeListArray.from_arrays([0, len(cells)], cells)
        yield pc.binary_join(whole, pa.scalar("", cells.type))[0].as_buffer()
    elif pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        yield cells.to_numpy().tobytes()
    elif sort_fields and pa.types.is_nested(cells.type):
        yield _canonical(cells.to_pylist())
    else:
        yield repr(cells.to_pylist()).encode()


def _valid(cells: pa.Array) -> bytes:
    return cells.is_valid().to_numpy(zero_copy_only=False).tobytes()


def _canonical(values: list[Any]) -> bytes:
    try:
        return json.dumps(values, sort_keys=True, default=_spelled).encode()
    except TypeError:  # Python's notation allows keys that JSON can neither sort nor write
        return pprint.pformat(values).encode()


def _spelled(value: Any) -> str:
    """A set's own order changes from one process to the next."""
    return repr(sorted(map(repr, value)) if isinstance(value, set) else value)
