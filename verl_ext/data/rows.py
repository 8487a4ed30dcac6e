"""The rows of several files as one sequence, and what can be said of all of them without tokenising."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.config.settings import DataSettings
from verl_ext.data.cells import BadRow, is_blank
from verl_ext.data.checks import check_table
from verl_ext.data.columns import find_roles, headings
from verl_ext.data.digest import table_digest
from verl_ext.data.questions import SEPARATOR, question_texts
from verl_ext.data.readers.files import read_tables
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.sheets.review import reviewed
from verl_ext.data.table import BATCH_ROWS, Table, matches
from verl_ext.data.tasks import RawRow, TaskBuilder
from verl_ext.data.template import placeholders
from verl_ext.data.visibility import leak_warnings, may_be_needed, unseen_notes

SLACK = 8
"""Tokens allowed for what a tokenizer does at the seams between template and content."""
SAMPLES = 20
"""Rows in which to look whether the prompt already holds another column's text."""
MOST_VARIABLE_SETS = 64
"""With more, the rows' variables hold text of their own and are no mere switches."""


class Rows:
    def __init__(
        self, sources: list[Any], settings: DataSettings, builder: TaskBuilder, notes: list[str], warnings: list[str]
    ) -> None:
        """Read the files and refuse faulty rows. What many shards have in common is said once, of the first."""
        self.settings, self.builder = settings, builder
        self.tables: list[Table] = []
        self.roles: list[ColumnRoles] = []
        self.starts = [0]
        self.one_of_each_kind: list[int] = []
        """Rows that differ in their roles or in their variables, and so in what a chat template makes of them."""
        noted: dict[str, str] = {}
        warned: dict[str, str] = {}
        for table in read_tables(sources, headings(settings), notes):
            table, roles = self._inspect(table, self.starts[-1], noted, warned)
            self.tables.append(table)
            self.roles.append(roles)
            self.starts.append(self.starts[-1] + len(table))
        notes += [f"{place}: {text}" for text, place in noted.items()]
        warnings += [f"{place}: {text}" for text, place in warned.items()]
        digests = (
            table_digest(table, None if builder.code else roles)
            for table, roles in zip(self.tables, self.roles, strict=True)
        )
        self.digest = hashlib.sha256(b"".join(digests)).digest()

    def _inspect(
        self, table: Table, start: int, notes: dict[str, str], warnings: dict[str, str]
    ) -> tuple[Table, ColumnRoles]:
        transformed = self.builder.code is not None
        first = self.builder.transform(table.row(0), 0, start, table.where(0))
        columns = list(first) if transformed else table.arrow.column_names
        roles = find_roles(self.settings, table.name, columns, lambda text: notes.setdefault(text, table.name))
        table = reviewed(table, roles, notes)
        for text in leak_warnings(roles, first):
            warnings.setdefault(text, table.name)
        if not transformed:  # a transform may mend what would be refused here
            self.one_of_each_kind += [start + index for index in check_table(table, roles, notes)]
        samples = {
            column: [first] if transformed else list(islice(_filled_rows(table, column), SAMPLES))
            for column in may_be_needed(roles, columns)
        }
        with suppress(BadRow):  # building the prompt reports it
            for text in unseen_notes(roles, samples):
                notes.setdefault(text, table.name)
        return table, roles

    def __len__(self) -> int:
        return self.starts[-1]

    def raw_row(self, row: int, draw: int = 0, epoch: int = 0) -> RawRow:
        file = bisect_right(self.starts, row) - 1
        table, index = self.tables[file], row - self.starts[file]
        return RawRow(draw, epoch, row, table.where(index), table.row(index), self.roles[file])

    def texts(self) -> Iterator[tuple[ColumnRoles, pa.Array]]:
        for table, roles in zip(self.tables, self.roles, strict=True):
            for batch in question_texts(table, roles, self.builder.code is not None):
                yield roles, batch

    def questions(self) -> pa.ChunkedArray:
        """Return the text that each row puts into its prompt."""
        return pa.chunked_array([batch for _, batch in self.texts()])

    @cached_property
    def token_bounds(self) -> np.ndarray:
        """For each row, a length that its prompt cannot exceed: a token covers at least one byte."""
        bounds, overheads = [], dict[int, int]()
        for roles, texts in self.texts():
            overhead = overheads[id(roles)] = overheads.get(id(roles)) or self._overhead(roles)
            repeats = max(map(placeholders(roles.settings.prompt_template).count, roles.fields))
            parts = pc.count_substring(texts, SEPARATOR).to_numpy() + 1
            bounds.append(pc.binary_length(texts).to_numpy() * repeats + parts * overhead)
        return np.concatenate(bounds)

    def _overhead(self, roles: ColumnRoles) -> int:
        """The most tokens that the templates add to a message."""
        probe, limit = dict.fromkeys(roles.fields.values(), "x"), self.builder.settings.max_prompt_length
        try:
            messages, encode = roles.messages(probe), self.builder.template.encode
            prompts = [encode(messages, None, variables, limit)[1] for variables in [{}, *self.variable_sets]]
        except BadRow:  # the template wants more than one plain turn, so only real rows can tell
            return limit
        return max(len(ids) if ids else limit for ids in prompts) + SLACK

    @cached_property
    def variable_sets(self) -> list[dict[str, Any]]:
        """The different ones that rows give the chat template, up to one more than `MOST_VARIABLE_SETS`."""
        found: list[dict[str, Any]] = []
        for row in self.one_of_each_kind or [0]:
            if (variables := self.builder.variables(self.raw_row(row))) and variables not in found:
                found.append(variables)
            if len(found) > MOST_VARIABLE_SETS:
                break
        return found

    @property
    def have_more_than_text(self) -> bool:
        """Whether tools, calls, thinking or variables may lengthen a prompt by more than `token_bounds` knows."""
        if self.builder.settings.routing or len(self.variable_sets) > MOST_VARIABLE_SETS:
            return True
        return any(
            "tools" in table.arrow.column_names or any(_has_fields(table, column) for column in roles.fields.values())
            for table, roles in zip(self.tables, self.roles, strict=True)
        )

    def source_of_each(self) -> np.ndarray:
        """As the files have it, before any transform."""
        sources: list[Any] = []
        for table, roles in zip(self.tables, self.roles, strict=True):
            has_column = roles.source in table.arrow.column_names
            sources += table.values(table.arrow[roles.source]) if has_column else [None] * len(table)
        return np.array(list(map(self.roles[0].data_source, sources)), dtype=object)

    def data_sources(self, rows: np.ndarray) -> set[str]:
        found = set()
        for table, roles, start in zip(self.tables, self.roles, self.starts, strict=False):
            own = rows[(rows >= start) & (rows < start + len(table))] - start
            if len(own) and roles.source in table.arrow.column_names:
                found |= set(map(roles.data_source, table.values(table.arrow[roles.source].take(own).unique())))
            elif len(own) and not roles.source:
                found.add(roles.data_source(None))
        return found


def _filled_rows(table: Table, column: str) -> Iterator[dict[str, Any]]:
    for number, cells in enumerate(table.batches(column)):
        if cells.null_count < len(cells):
            values = enumerate(table.values(cells), number * BATCH_ROWS)
            yield from (table.row(index) for index, value in values if not is_blank(value))


def _has_fields(table: Table, column: str) -> bool:
    """Whether messages have text outside their content. A field is in a struct's type, or a key in JSON text."""
    key = r"""tool_calls|reasoning_content|thinking(?:\\?["']:|: (?:large_)?string)"""
    return any(re.search(key, str(cells.type)) or matches(cells, key) for cells in table.batches(column))
