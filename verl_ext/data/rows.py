"""The rows of several files as one sequence, with checks that cover all of them without tokenising."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.data.builder import Job, PromptBuilder
from verl_ext.data.files import read_tables
from verl_ext.data.layout import BadRow, Layout, as_messages, as_text, find_layout, headings, placeholders
from verl_ext.data.table import BATCH_ROWS, Table, is_list, is_text
from verl_ext.errors import UserError

JOINT = pa.scalar("\x1e", pa.large_string())
SLACK = 8
"""Tokens allowed for what a tokenizer does at the seams between template and content."""


class Rows:
    def __init__(self, patterns: list[str], builder: PromptBuilder, notes: list[str]) -> None:
        self.builder = builder
        self.tables = read_tables(patterns, headings(builder.data), notes)
        self.starts = [0, *accumulate(map(len, self.tables))]
        self.layouts = []
        for table, start in zip(self.tables, self.starts, strict=False):
            columns = table.arrow.column_names
            if builder.code:  # the columns that count are those that the transform returns
                columns = list(builder.transform(table.row(0), 0, start, table.where(0)))
            self.layouts.append(find_layout(builder.plan.config, table.name, columns, notes))
        self.digest = hashlib.sha256(b"".join(table.digest() for table in self.tables)).digest()

    def __len__(self) -> int:
        return self.starts[-1]

    def job(self, row: int, draw: int = 0, epoch: int = 0) -> Job:
        file = bisect_right(self.starts, row) - 1
        table, index = self.tables[file], row - self.starts[file]
        return Job(draw, epoch, row, table.where(index), table.row(index), self.layouts[file])

    def texts(self) -> Iterator[tuple[Layout, pa.Array]]:
        """In batches, all that each row puts into its prompt. Rows with equal text are the same question."""
        for table, layout in zip(self.tables, self.layouts, strict=True):
            columns, chat = list(layout.fields.values()), layout.fields.get("prompt")
            if self.builder.code:  # which may read any column, and may mend what would be refused here
                present = [column for column in columns if column in table.arrow.column_names]
                columns, chat = table.arrow.column_names if present != columns else columns, None
            for number, batch in enumerate(zip(*map(table.batches, columns), strict=True)):
                parts = [
                    _text(table, cells, column, column == chat, number * BATCH_ROWS)
                    for column, cells in zip(columns, batch, strict=True)
                ]
                yield layout, parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, JOINT)

    def texts_of(self, rows: np.ndarray) -> pa.Array:
        chosen, start, pieces = np.isin(np.arange(len(self)), rows), 0, []
        for _, texts in self.texts():
            pieces.append(texts.filter(chosen[start : start + len(texts)]))
            start += len(texts)
        return pa.concat_arrays(pieces)

    def among(self, questions: pa.Array) -> np.ndarray:
        """For each row, the index of its text in `questions`, or -1."""
        return np.concatenate([pc.index_in(texts, questions).fill_null(-1).to_numpy() for _, texts in self.texts()])

    def token_bounds(self) -> np.ndarray:
        """For each row, a length that its prompt cannot exceed: a token covers at least one byte."""
        bounds = []
        for layout, texts in self.texts():
            probe = dict.fromkeys(layout.fields.values(), "x")
            try:
                overhead = len(self.builder.encode(layout.messages(probe))[1]) + SLACK
            except BadRow:  # the template wants more than one plain turn, so only real rows can tell
                overhead = self.builder.data.max_prompt_length
            repeats = max(map(placeholders(layout.data).count, layout.fields))
            parts = pc.count_substring(texts, JOINT.as_py()).to_numpy() + 1
            bounds.append(pc.binary_length(texts).to_numpy() * repeats + parts * overhead)
        return np.concatenate(bounds)

    def check_answers(self) -> None:
        for table, layout in zip(self.tables, self.layouts, strict=True):
            if not (layout.answer and layout.needs_answer):
                continue
            nested = layout.answer not in table.arrow.column_names
            column, _, field = layout.answer.partition(".") if nested else (layout.answer, "", "")
            for number, cells in enumerate(table.batches(column)):
                has_field = pa.types.is_struct(cells.type) and field in cells.type.names
                leaf = pc.struct_field(cells, field) if has_field else cells
                if not table.encoded and has_field == nested and is_text(leaf.type) and _filled(leaf):
                    continue
                for index, value in enumerate(table.values(cells), number * BATCH_ROWS):
                    try:
                        layout.ground_truth({column: value})
                    except BadRow as error:
                        raise UserError(f"{table.where(index)}: {error}") from None

    def data_sources(self, rows: np.ndarray) -> set[str]:
        found = set()
        for table, layout, start in zip(self.tables, self.layouts, self.starts, strict=False):
            own = rows[(rows >= start) & (rows < start + len(table))] - start
            if len(own) and layout.source in table.arrow.column_names:
                found |= set(map(layout.data_source, table.values(table.arrow[layout.source].take(own).unique())))
            elif len(own) and not layout.source:
                found.add(layout.data_source(None))
        return found


def _filled(texts: pa.Array) -> bool:
    return not texts.null_count and pc.all(pc.match_substring_regex(texts, r"\S")).as_py()


def _text(table: Table, cells: pa.Array, column: str, is_prompt: bool, start: int) -> pa.Array:
    # Sound columns of the usual types stay in Arrow. The slow path takes the others, and finds the faulty row.
    if not table.encoded and is_text(cells.type) and _filled(cells):
        return cells.cast(pa.large_string())
    if (
        is_list(cells.type)
        and pa.types.is_struct(kind := cells.type.value_type)
        and {*kind.names} >= {"role", "content"}
    ):
        turns, counts = cells.flatten(), pc.list_value_length(cells).fill_null(0).to_numpy()
        roles, contents, ends = pc.struct_field(turns, "role"), pc.struct_field(turns, "content"), counts.cumsum()
        sound = counts.all() and all(is_text(part.type) and _filled(part) for part in (roles, contents))
        if sound and "assistant" not in roles.take(ends - 1).unique().to_pylist():
            lists = pa.LargeListArray.from_arrays(np.append(0, ends), contents.cast(pa.large_string()))
            return pc.binary_join(lists, JOINT)
    texts = []
    for index, value in enumerate(table.values(cells), start):
        try:
            parts = [turn["content"] for turn in as_messages(value, column)] if is_prompt else [as_text(value)]
            texts.append(JOINT.as_py().join(parts).encode())
        except (BadRow, UnicodeEncodeError) as error:
            raise UserError(f"{table.where(index)}: {error}") from None
    return pa.array(texts, pa.large_string())
