"""Hashes a table's values for the data fingerprint, by which a resume tells whether the data has changed.

The hash ignores the file's name, compression and row groups, and the order of columns and keys. It does depend on
whether the rows came from JSON, on the width of numbers (int32 or int64), and on `BATCH_ROWS`, since a column is
encoded batch by batch.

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

from verl_ext.data.cells import parse_serialised
from verl_ext.data.json_table import JsonCells, JsonTable
from verl_ext.data.messages import SERIALISED_OBJECT_START, parse_conversation
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.table import Table, count_matches, is_list, is_text, split_by_type

Parser = Callable[[Any], Any]
"""Parses text that holds a serialised list or object, and returns any other value unchanged."""


def table_digest(table: Table, roles: ColumnRoles | None) -> bytes:
    """Hash a table.

    `roles` says in which columns the run parses serialised objects. There the parsed object is hashed, so that its
    spacing and key order do not count. Pass None if the rows go to a transform, which gets the text unparsed.
    """
    parsers = _parsers(roles) if roles else {}
    if isinstance(table, JsonTable):
        return _hash_batches(table.cells, lambda column, cells: _json_pieces(cells, parsers.get(column)))
    return hash_columns(table, lambda column, cells: _arrow_pieces(cells, parsers.get(column)))


def _parsers(roles: ColumnRoles) -> dict[str, Parser]:
    """Return the parser of each column whose text the run reads as an object."""
    object_columns = [roles.extra_column]
    if roles.answer_field:  # the ground truth is one field of the answer column's object
        object_columns.append(roles.answer_column)
    parsers: dict[str, Parser] = {}
    for column in object_columns:
        if column is not None and column not in roles.input_columns:  # in a prompt, each character of the text counts
            parsers[column] = parse_serialised
    if roles.prompt_column is not None:
        parsers[roles.prompt_column] = parse_conversation
    return parsers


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
    """Return the bytes to hash for one batch of an Arrow column."""
    if not (parse and count_matches(cells, SERIALISED_OBJECT_START)):
        return content(cells, sort_fields=True)
    texts = cells.to_pylist()
    try:
        # Reading the batch as one JSON list is several times faster than `parse`. It also parses cells that `parse`
        # would leave as text, such as a prompt that is JSON but no conversation. Stored hashes depend on that,
        # though it means that a change to the spacing of such a prompt goes unnoticed.
        values = json.loads(f"[{','.join(texts)}]")
    except (ValueError, TypeError, RecursionError):  # some cell is null, or is not JSON
        values = list(map(parse, texts))
    return [_validity_mask(cells), _canonical(values)]


def _json_pieces(cells: JsonCells, parse: Parser | None) -> Iterable[Any]:
    """Return the bytes to hash for one batch of a JSON column."""
    if not isinstance(cells.serialised, bytes):  # an Arrow array: no cell is an object or looks like one
        return content(cells.serialised, sort_fields=True)
    # `parse` changes only cells that are text. If all cells are objects already, it would give the same bytes again.
    has_scalars = any(not pa.types.is_nested(part.type) for part in split_by_type(cells.arrow))
    if parse and has_scalars:
        return [cells.present.tobytes(), _canonical(list(map(parse, json.loads(cells.serialised))))]
    return [cells.present.tobytes(), cells.serialised]


def content(cells: pa.Array, sort_fields: bool) -> Iterator[Any]:
    """Yield the bytes to hash for an Arrow array: which cells are null, and then the values of the others.

    Arrow's own buffers would not do, since their padding and offsets differ between equal arrays. With `sort_fields`,
    the order of a struct's fields does not count. Only checkpoints of format 1 were hashed without it.
    """
    yield _validity_mask(cells)
    cells = cells.drop_null() if cells.null_count else cells
    if not len(cells):
        return
    if pa.types.is_struct(cells.type):
        fields = list(zip(cells.type.names, cells.flatten(), strict=True))
        if sort_fields:
            fields.sort(key=lambda field: field[0])
        for name, child in fields:
            yield name.encode()
            yield from content(child, sort_fields)
    elif is_list(cells.type):
        yield pc.list_value_length(cells).to_numpy().astype(np.int64).tobytes()
        yield from content(cells.flatten(), sort_fields)
    elif is_text(cells.type):
        cells = cells.cast(pa.large_string())
        yield pc.binary_length(cells).to_numpy().tobytes()
        # All texts end to end, joined as the items of a single list.
        whole = pa.LargeListArray.from_arrays([0, len(cells)], cells)
        yield pc.binary_join(whole, pa.scalar("", cells.type))[0].as_buffer()
    elif pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        yield cells.to_numpy().tobytes()
    elif sort_fields and pa.types.is_nested(cells.type):
        yield _canonical(cells.to_pylist())
    else:
        yield repr(cells.to_pylist()).encode()


def _validity_mask(cells: pa.Array) -> bytes:
    return cells.is_valid().to_numpy(zero_copy_only=False).tobytes()


def _canonical(values: list[Any]) -> bytes:
    """Serialise values with their keys sorted."""
    try:
        return json.dumps(values, sort_keys=True, default=_stable_repr).encode()
    except TypeError:  # a parsed Python literal may have keys that JSON can neither sort nor write
        return pprint.pformat(values).encode()


def _stable_repr(value: Any) -> str:
    """Serialise a value that JSON has no type for. A set is sorted, since its order differs between processes."""
    return repr(sorted(map(repr, value)) if isinstance(value, set) else value)
