"""Hashes the content of a table, so that the hash does not depend on how its file was written.

Released checkpoints hold these hashes, so the bytes that are hashed must not change.
"""

import hashlib
import json
import pprint
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.data.cells import unpacked
from verl_ext.data.json_table import JsonCells, JsonTable
from verl_ext.data.messages import SPELLED_OUT, conversation_in
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.table import Table, count_matches, is_list, is_text, members_of

Parser = Callable[[Any], Any]
"""Turns text that spells an object into that object, and returns any other value unchanged."""


def table_digest(table: Table, roles: ColumnRoles | None) -> bytes:
    """Hash a table.

    With `roles`, an object that is saved as text and that the run parses counts as that object, however it is spelled.
    Pass None if the rows go to a transform, which sees the spelling.
    """
    parsers: dict[str | None, Parser] = {}
    if roles:
        parsers = {roles.extra: unpacked, roles.answer if roles.answer_field else None: unpacked}
        parsers = {column: parse for column, parse in parsers.items() if column not in roles.shown}
        parsers[roles.fields.get("prompt")] = conversation_in
    if isinstance(table, JsonTable):
        return _hash_batches(table.cells, lambda column, cells: _json_pieces(cells, parsers.get(column)))
    return hash_columns(table, lambda column, cells: _arrow_pieces(cells, parsers.get(column)))


def hash_columns(table: Table, pieces: Callable[[str, pa.Array], Iterable[Any]]) -> bytes:
    """Hash the bytes that `pieces` gives for each batch of each column."""
    return _hash_batches({column: table.batches(column) for column in table.columns}, pieces)


def _hash_batches(columns: Mapping[str, Iterable[Any]], pieces: Callable[[str, Any], Iterable[Any]]) -> bytes:
    digest = hashlib.sha256()
    for column in sorted(columns):
        digest.update(column.encode())
        for cells in columns[column]:
            for piece in pieces(column, cells):
                digest.update(piece)
    return digest.digest()


def _arrow_pieces(cells: pa.Array, parse: Parser | None) -> Iterable[Any]:
    if not (parse and count_matches(cells, SPELLED_OUT)):
        return content(cells, sort_fields=True)
    texts = cells.to_pylist()
    try:
        values = json.loads(f"[{','.join(texts)}]")  # one call for the batch is several times faster
    except (ValueError, TypeError, RecursionError):
        values = list(map(parse, texts))
    return [_valid(cells), _canonical(values)]


def _json_pieces(cells: JsonCells, parse: Parser | None) -> Iterable[Any]:
    if not isinstance(cells.canonical, bytes):
        return content(cells.canonical, sort_fields=True)
    may_hold_text = any(not pa.types.is_nested(member.type) for member in members_of(cells.typed))
    if parse and may_hold_text:
        return [cells.present.tobytes(), _canonical(list(map(parse, json.loads(cells.canonical))))]
    return [cells.present.tobytes(), cells.canonical]


def content(cells: pa.Array, sort_fields: bool) -> Iterator[Any]:
    """Yield bytes that depend only on the values. Arrow's buffers would not do: they hold padding and offsets too."""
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
    """Write a value that JSON lacks. A set is sorted, since its order changes from one process to the next."""
    return repr(sorted(map(repr, value)) if isinstance(value, set) else value)
