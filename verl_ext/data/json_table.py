"""A table of JSON rows, whose columns need not have one type.

Each row stays JSON text until it is drawn, so that it reaches the run exactly as Python's `json` reads it. While the
rows are parsed at start-up, each column is also put into the two forms that the checks and the fingerprint read.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from json.encoder import encode_basestring_ascii
from types import NoneType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from verl_ext.data.table import BATCH_ROWS, MAX_DEPTH, Table, count_matches, mixed_array

MAX_FIELDS = 64
"""Objects with more distinct keys than this use them as data, so the keys do not become Arrow fields."""
_ARROW_TYPES = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_(), NoneType: pa.null()}


class NestedTooDeeply(ValueError):
    """Some row of a batch has more than `MAX_DEPTH` levels."""


class JsonCells(NamedTuple):
    """One batch of one column."""

    arrow: pa.Array
    """The values as Arrow types, for checks that look at many rows at once. Mixed types make a `mixed_array`."""
    present: np.ndarray
    """Which rows have the key."""
    serialised: bytes | pa.Array
    """The values as JSON, for the fingerprint. It has two forms, since stored fingerprints were computed from these:

    - bytes, the whole batch as one JSON list with sorted keys, if any cell is a list or an object, or text that starts
      like one;
    - otherwise an array with the JSON text of each cell, which is null where the row lacks the key.
    """


class JsonBatch(NamedTuple):
    """`BATCH_ROWS` consecutive rows, or the last ones of a table."""

    lines: Sequence[int]
    documents: pa.Array
    """The JSON text of each row."""
    columns: dict[str, JsonCells]


@dataclass(frozen=True)
class JsonTable(Table):
    """Rows that were read from JSON. Here `arrow` has a single column, with the JSON text of each row."""

    cells: dict[str, list[JsonCells]] = field(default_factory=dict)
    """By column, its batches."""
    is_json: ClassVar[bool] = True

    @property
    def columns(self) -> list[str]:
        return list(self.cells)

    def row(self, index: int) -> dict[str, Any]:
        row = json.loads(self.arrow[0][index].as_py())
        return {column: row[column] for column in self.cells if column in row}

    def without(self, columns: Sequence[str]) -> "JsonTable":
        return replace(self, cells={name: cells for name, cells in self.cells.items() if name not in columns})

    def pieces(self, column: str) -> Iterator[pa.Array]:
        return self.batches(column)

    def batches(self, column: str) -> Iterator[pa.Array]:
        return (batch.arrow for batch in self.cells[column])

    def batch_values(self, column: str, number: int, offsets: np.ndarray | None = None) -> list[Any]:
        documents = self.arrow[0].chunk(number)
        documents = documents if offsets is None else documents.take(offsets)
        return [row.get(column) for row in json.loads(b"[%b]" % b",".join(documents.to_pylist()))]


def json_table(name: str, batches: Iterable[JsonBatch], unit: str) -> JsonTable:
    """Join batches into a table. Its columns are in the order in which their keys first occur."""
    parts = list(batches)
    columns = dict.fromkeys(column for part in parts for column in part.columns)
    if not columns:  # empty objects count as no rows
        parts = []
    cells = {column: [part.columns.get(column) or _absent(len(part.lines)) for part in parts] for column in columns}
    documents = pa.table({"json": pa.chunked_array([part.documents for part in parts], pa.large_binary())})
    return JsonTable(name, documents, list(chain.from_iterable(part.lines for part in parts)), unit, cells=cells)


def json_batch(lines: Sequence[int], documents: Sequence[str | bytes], rows: Sequence[dict[str, Any]]) -> JsonBatch:
    """Split parsed rows into columns. `documents` has the text from which each row was parsed."""
    assert len(rows) <= BATCH_ROWS
    columns = {column: _cells(rows, column) for column in dict.fromkeys(chain.from_iterable(rows))}
    "".join(columns).encode()  # refuses a column name with half of a surrogate pair
    return JsonBatch(lines, pa.array(documents, pa.large_binary()), columns)


def is_too_deep(value: Any, levels: int = MAX_DEPTH) -> bool:
    """Say whether a value has more than `levels` levels of lists and objects."""
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_too_deep(item, levels - 1) for item in items)


def _absent(size: int) -> JsonCells:
    """Return the cells of a batch in which no row has the key."""
    return JsonCells(pa.nulls(size), np.zeros(size, bool), pa.nulls(size))


def _cells(rows: Sequence[dict[str, Any]], column: str) -> JsonCells:
    values = list(map(dict.get, rows, repeat(column)))
    types = set(map(type, values))
    arrow = _as_arrow(values, types, MAX_DEPTH - 1)
    present = np.array([column in row for row in rows]) if NoneType in types else np.ones(len(rows), bool)
    if types.isdisjoint([dict, list]):
        texts = pa.array(_json_texts(values, types), pa.large_string(), mask=~present)
        if not count_matches(texts, r'^" *[\[{]'):  # no string starts with [ or {
            return JsonCells(arrow, present, texts)
    return JsonCells(arrow, present, json.dumps(values, sort_keys=True, check_circular=False).encode())


def _json_texts(scalars: list[Any], types: set[type]) -> list[str]:
    """Return what `json.dumps` gives for each value, without the cost of calling it for each."""
    if types == {str}:
        return list(map(encode_basestring_ascii, scalars))
    return json.dumps(scalars, separators=("\n", ":"))[1:-1].split("\n")  # a newline within text is escaped


def _as_arrow(values: list[Any], types: set[type], levels: int) -> pa.Array:
    """Convert JSON values of the given types, which may have `levels` more levels of nesting.

    Arrow's own conversion would refuse mixed types, or silently convert them to one.
    """
    non_null_types = types - {NoneType}
    if len(non_null_types) > 1:
        arrays = []
        for kind in sorted(non_null_types, key=lambda kind: kind.__name__):
            of_this_type = [value if type(value) is kind else None for value in values]
            arrays.append(_as_arrow(of_this_type, {kind, NoneType}, levels))
        return mixed_array(arrays)
    kind = non_null_types.pop() if non_null_types else NoneType
    try:
        if kind in _ARROW_TYPES:
            return pa.array(values, _ARROW_TYPES[kind])
        return _nested_as_arrow(values, kind, NoneType in types, levels)
    except (OverflowError, UnicodeEncodeError):  # an integer beyond 64 bits, or half of a surrogate pair
        return _opaque(values, levels)


def _nested_as_arrow(values: list[Any], kind: type, has_nulls: bool, levels: int) -> pa.Array:
    if levels == 0:
        raise NestedTooDeeply
    nulls = pa.array([value is None for value in values]) if has_nulls else None
    containers = [value or kind() for value in values] if has_nulls else values  # a null becomes [] or {}

    def convert(items: Iterable[Any]) -> pa.Array:
        listed = list(items)
        return _as_arrow(listed, set(map(type, listed)), levels - 1)

    if kind is list:
        offsets = np.cumsum([0, *map(len, containers)])
        return pa.LargeListArray.from_arrays(offsets, convert(chain.from_iterable(containers)), mask=nulls)
    keys = sorted(set().union(*containers))
    if not 0 < len(keys) <= MAX_FIELDS:
        return _opaque(values, levels)
    return pa.StructArray.from_arrays(
        [convert(map(dict.get, containers, repeat(key))) for key in keys], keys, mask=nulls
    )


def _opaque(values: list[Any], levels: int) -> pa.Array:
    """Stand in for values that Arrow cannot hold, with bytes that are equal only where the values are."""
    if any(is_too_deep(value, levels) for value in values):
        raise NestedTooDeeply
    return pa.array([None if value is None else ascii(value) for value in values], pa.large_binary())
