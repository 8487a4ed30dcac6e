"""The fingerprint that checkpoints of format 1 hold. It serves only to resume them, and its results must not change.

That format stripped quoted CSV cells, hashed keys in file order, and knew fewer ways to write a question.
"""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from verl_ext.data.cells import as_text, fold
from verl_ext.data.digest import content, hash_columns
from verl_ext.data.rows import JOINT, Rows
from verl_ext.data.table import Table


class Format1Rows(Rows):
    """The same rows as format 1 saw them. Which of them count as copies decides which are trained on."""

    def __init__(self, rows: Rows) -> None:
        self.settings, self.builder, self.starts, self.roles = rows.settings, rows.builder, rows.starts, rows.roles
        self.tables = list(map(_stripped, rows.tables))
        digests = (hash_columns(table, lambda _, cells: content(cells, sort_fields=False)) for table in self.tables)
        self.digest = hashlib.sha256(b"".join(digests)).digest()

    def cell_text(self, value: Any, column: str, is_prompt: bool, label: str | None) -> str:
        if is_prompt and isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content)"', value):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if not (is_prompt and isinstance(value, list | dict)):
            return as_text(str(value) if isinstance(value, bytes | list | dict) else value)
        turns = value if isinstance(value, list) else [value]
        return JOINT.join(str(text) for turn in turns for key, text in turn.items() if fold(key) == "content")


def _stripped(table: Table) -> Table:
    if not table.is_grid:
        return table
    columns = [pa.array([cell.strip() for cell in cells.to_pylist()], cells.type) for cells in table.arrow.columns]
    return replace(table, arrow=pa.table(columns, table.arrow.column_names))
