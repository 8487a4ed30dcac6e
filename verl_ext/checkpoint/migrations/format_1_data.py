"""The fingerprint of a data set, as format 1 computed it.

That format stripped quoted CSV cells, hashed keys in file order, and knew fewer ways to write a question.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from verl_ext.core.errors import UserError
from verl_ext.data.cells import as_text, normalise_name
from verl_ext.data.digest import content, hash_columns
from verl_ext.data.questions import SEPARATOR, InputColumn, plain_texts, question_texts
from verl_ext.data.selection import select
from verl_ext.data.stream import TaskStream, fingerprint
from verl_ext.data.table import Table


def format_1_fingerprint(stream: TaskStream, transform_digest: str) -> str:
    """Return what a checkpoint of format 1 holds for these files and settings. `transform_digest` may be empty."""
    rows, chosen = stream.rows, stream.chosen
    tables = list(map(_with_stripped_cells, rows.tables))
    digests = (
        hash_columns(_with_json_cells(table), lambda _, cells: content(cells, sort_fields=False)) for table in tables
    )

    def questions() -> pa.ChunkedArray:
        pairs = zip(tables, rows.roles, strict=True)
        transformed = rows.builder.code is not None
        return pa.chunked_array([batch for pair in pairs for batch in question_texts(*pair, transformed, _texts)])

    if stream.end is None:  # training rows, whose selection depends on which questions count as duplicates
        with suppress(UserError):  # that format refused these files, so no checkpoint will match
            chosen = select(rows, 0, [], questions)[0]
    return fingerprint(hashlib.sha256(b"".join(digests)).digest(), chosen, transform_digest)


def _with_stripped_cells(table: Table) -> Table:
    if not table.is_grid:
        return table
    columns = [pa.array([cell.strip() for cell in cells.to_pylist()], cells.type) for cells in table.arrow.columns]
    return replace(table, arrow=pa.table(columns, table.columns))


def _with_json_cells(table: Table) -> Table:
    """Format 1 held each cell of a JSON file as its JSON text, and an absent key as null."""
    if not table.is_json:
        return table
    rows = list(map(table.row, range(len(table))))
    cells = {name: [json.dumps(row[name]) if name in row else None for row in rows] for name in table.columns}
    return Table(table.name, pa.table({name: pa.array(texts, pa.large_string()) for name, texts in cells.items()}))


def _texts(table: Table, column: InputColumn) -> Iterator[pa.Array]:
    """Yield, in batches, the text by which format 1 compared the cells of a column to find duplicate questions."""
    for number, cells in enumerate(table.batches(column.name)):
        texts = None if table.is_json else plain_texts(cells, column)
        if texts is None:
            values = table.batch_values(column.name, number)
            texts = pa.array([_cell_text(value, column.is_prompt) for value in values], pa.large_string())
        yield texts


def _cell_text(value: Any, is_prompt: bool) -> str:
    """Return a cell as text. Of a chat, also one written as JSON (`[{"role": ...`), only the contents count."""
    if is_prompt and isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content)"', value):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not (is_prompt and isinstance(value, list | dict)):
        return as_text(str(value) if isinstance(value, bytes | list | dict) else value)
    turns = value if isinstance(value, list) else [value]
    return SEPARATOR.join(str(text) for turn in turns for key, text in turn.items() if normalise_name(key) == "content")
