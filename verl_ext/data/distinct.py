"""Finds the distinct rows of an Arrow batch, by their values or only by their shape.

A row's shape is its types, nulls, list lengths and blank texts, without what the texts and numbers say. A million rows
usually come in a handful of shapes, and slow Python code then needs to read only one row of each.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.data.table import BLANKS, contains, is_list, is_text, split_by_type


@dataclass(frozen=True)
class Shape:
    """Adjusts what counts as a row's shape. By default, every field of an object counts and no text does."""

    significant: Callable[[str | None, pa.Array], pa.Array | None] = lambda _field, _texts: None
    """Gets the name of a field (None for whole cells) and its texts. Returns the part of each text that counts, with
    null where nothing does, or None if that holds for all of them."""
    reads_field: Callable[[str], bool] = lambda _field: True
    """Says whether a field of an object counts at all."""


def first_rows(codes: np.ndarray) -> np.ndarray:
    """Return the first row with each code, in row order."""
    return np.sort(np.unique(codes, return_index=True)[1])


def row_codes(columns: list[pa.Array], shape: Shape | None = None) -> np.ndarray:
    """Give each row a number. Rows share one only if they have the same shape, or without `shape` the same values."""
    return _combine([_codes(cells, shape, None) for cells in columns])


def _codes(cells: pa.Array, shape: Shape | None, field: str | None) -> np.ndarray:
    """Number the cells of one column, or of the `field` within its objects, as `row_codes` does."""
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    kind = cells.type
    if cells.null_count == len(cells):
        return np.zeros(len(cells), np.int64)
    if len(members := split_by_type(cells)) > 1:
        return _combine([_codes(member, shape, field) for member in members])
    if pa.types.is_struct(kind):
        fields = zip(kind.names, cells.flatten(), strict=True)
        parts = [_codes(child, shape, name) for name, child in fields if not shape or shape.reads_field(name)]
        return _combine([_by_value(cells.is_valid()), *parts])
    if is_list(kind):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        # Lists are compared as the text of their items' codes, such as "0 2 1".
        items = pa.array(_codes(cells.flatten(), shape, field)).cast(pa.string())
        sequences = pc.binary_join(pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), items), " ")
        return _combine([_by_value(cells.is_valid()), _by_value(sequences)])
    if shape and is_text(kind):
        significant = shape.significant(field, cells)
        parts = [_by_value(cells.is_valid()), contains(cells, f"[^{BLANKS}]")]
        return _combine(parts if significant is None else [*parts, _by_value(significant)])
    if shape and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return _combine([_by_value(cells.is_valid()), _by_value(cells.is_null(nan_is_null=True))])
    try:
        return _by_value(cells)
    except pa.ArrowNotImplementedError:  # Arrow cannot compare maps and some other types, so every row is distinct
        return np.arange(len(cells))


def _by_value(cells: pa.Array) -> np.ndarray:
    return cells.dictionary_encode(null_encoding="encode").indices.to_numpy().astype(np.int64)


def _combine(parts: list[np.ndarray]) -> np.ndarray:
    """Number the distinct combinations of several codes."""
    codes = np.zeros(len(parts[0]), np.int64)
    for part in parts:
        if len(part) and part.min() != part.max():
            codes = _by_value(pa.array(codes * (int(part.max()) + 1) + part))
    return codes
