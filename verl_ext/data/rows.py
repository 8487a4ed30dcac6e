"""The rows of several sources as one sequence, and what can be learnt about all of them without tokenising."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.config.settings import DataSettings
from verl_ext.core.errors import UserError
from verl_ext.core.images import BadImage
from verl_ext.data.cells import BadRow, is_blank
from verl_ext.data.checks import check_table
from verl_ext.data.columns import find_roles
from verl_ext.data.digest import table_digest
from verl_ext.data.distinct import row_codes
from verl_ext.data.image_lengths import ESTIMATE_ERROR, Size, estimate_lengths
from verl_ext.data.image_scan import ImageScan, SourceImages, find_image_columns
from verl_ext.data.questions import SEPARATOR, question_texts, with_image_names
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.sheets.review import review_sheet
from verl_ext.data.sources.base import TaskSource
from verl_ext.data.table import BATCH_ROWS, Table, count_matches, split_by_type
from verl_ext.data.tasks import RawRow, TaskBuilder
from verl_ext.data.template import placeholders
from verl_ext.data.unread_images import sign_of_unread_images
from verl_ext.data.visibility import leak_warnings, unused_column_notes, unused_task_columns

TOKEN_SLACK = 8
"""Extra tokens to allow for how a tokenizer treats the seams between a template and its content."""
ROWS_SEARCHED_PER_COLUMN = 20
"""How many rows are searched to see whether the prompt already holds another column's text."""
MAX_VARIABLE_SETS = 64
"""If rows have more distinct sets of template variables, these are taken to hold free text rather than switches."""


class Rows:
    """All the training rows or all the validation rows, checked and numbered from 0 across their sources."""

    def __init__(
        self,
        sources: list[TaskSource],
        settings: DataSettings,
        builder: TaskBuilder,
        notes: list[str],
        warnings: list[str],
    ) -> None:
        """Refuse faulty rows. A note or warning that applies to many shards is given once, for the first."""
        self.sources, self.settings, self.builder = sources, settings, builder
        self.roles: list[ColumnRoles] = []
        self.images: list[SourceImages] = []
        self.unread_images: list[str] = []
        """For each source that has no images but seems meant to, its place and the sign of that."""
        self.starts = [0]
        """The number of each source's first row, and then the total."""
        self.one_of_each_kind: list[int] = []
        """Rows that differ in their messages' roles or their variables, and so in how a chat template treats them."""
        # By the text of a note or warning, the first place that it applies to.
        noted: dict[str, str] = {}
        warned: dict[str, str] = {}
        for source in sources:
            self.roles.append(self._inspect(source, self.starts[-1], noted, warned))
            self.starts.append(self.starts[-1] + len(source))
        notes += [f"{place}: {text}" for text, place in noted.items()]
        warnings += [f"{place}: {text}" for text, place in warned.items()]
        self.has_images = any(self.images)
        self.digest = hashlib.sha256(b"".join(map(self._fingerprint, sources, self.roles, self.images))).digest()

    def _fingerprint(self, source: TaskSource, roles: ColumnRoles, images: SourceImages) -> bytes:
        """Images count by their content, and not by the paths or the encoding in their column."""
        parsed_by = None if self.builder.code else roles
        if not images:
            return source.fingerprint(parsed_by)
        text_digest = table_digest(source.table.without(roles.image_columns), parsed_by)
        return b"%b%b of %d" % (text_digest, images.digest, len(source))

    def _inspect(self, source: TaskSource, start: int, notes: dict[str, str], warnings: dict[str, str]) -> ColumnRoles:
        """Find the roles of a source's columns and check its rows. A spreadsheet loses its rows of totals here."""
        table = source.table
        transformed = self.builder.code is not None
        first = self.builder.transform(source.row(0), epoch=0, row=start, where=table.where(0))
        columns = list(first) if transformed else table.columns
        roles = find_roles(self.settings, table.name, columns, lambda text: notes.setdefault(text, table.name))
        source.table = table = review_sheet(table, roles, notes)
        for text in leak_warnings(roles, first):
            warnings.setdefault(text, table.name)
        roles = replace(roles, image_columns=find_image_columns(table, roles))
        kinds = [] if transformed else check_table(table, roles, notes)  # a transform may repair what is refused there
        images = ImageScan(source, roles, self.builder, start, len(source) / sum(map(len, self.sources))).run(kinds)
        self.images.append(images)
        if not images:
            roles = replace(roles, image_columns=())
            if sign := sign_of_unread_images(first, roles, source.folder):
                self.unread_images.append(f"{table.where(0)}: {sign}")
        elif images.stray_tags:
            text = "the prompt has <image>, but the row has no image, so that is plain text in rows like this."
            warnings.setdefault(text, table.where(images.stray_tags[0]))
        if images.dark:
            text = (
                "an image of 16 or 32 bits comes out almost black in rows like this, as 12-bit data does. Scale it to "
                "the whole range of 16 bits, or save it in 8."
            )
            warnings.setdefault(text, table.where(min(images.dark)))
        if roles.answer_column in table.class_columns and not transformed:
            text = f"the answer is the number of a class in '{roles.answer_column}', and not its name. If the model "
            warnings.setdefault(f"{text}should write the name, put that in with data.transform.", table.name)
        kinds += {len(sizes): index for index, sizes in reversed(images.sizes.items())}.values()
        self.one_of_each_kind += [start + index for index in kinds if not transformed]
        samples = {
            column: [first] if transformed else list(islice(_filled_rows(table, column), ROWS_SEARCHED_PER_COLUMN))
            for column in unused_task_columns(roles, columns)
            if not (images and roles.may_hold_images(column))
        }
        with suppress(BadRow):  # building the prompt reports it
            for text in unused_column_notes(roles, samples):
                notes.setdefault(text, table.name)
        return roles

    def __len__(self) -> int:
        return self.starts[-1]

    @property
    def tables(self) -> list[Table]:
        return [source.table for source in self.sources]

    def raw_row(self, row: int, draw: int = 0, epoch: int = 0) -> RawRow:
        number = bisect_right(self.starts, row) - 1
        source, index = self.sources[number], row - self.starts[number]
        return RawRow(draw, epoch, row, source.table.where(index), source.row(index), self.roles[number], source.folder)

    def are_examined(self, rows: np.ndarray) -> np.ndarray:
        """Say for each row whether start-up reads it. It does not read the later rows of a large generator.

        Nor does it read most rows whose transform works on pixels.
        """
        source_of_row = np.searchsorted(self.starts, rows, side="right") - 1
        examined_ends = np.add(self.starts[:-1], list(map(len, self.tables)))
        skipped = [start + index for start, images in self._images_by_start for index in images.skipped]
        return (rows < examined_ends[source_of_row]) & ~np.isin(rows, skipped)

    @cached_property
    def questions(self) -> pa.ChunkedArray:
        """The text that each row puts into its prompt, and its images' names. Null for a row that is not examined."""
        batches: list[pa.Array] = []
        for source, roles, images in zip(self.sources, self.roles, self.images, strict=True):
            texts = question_texts(source.table.without(roles.image_columns), roles, self.builder.code is not None)
            batches += with_image_names(texts, images.names, len(source.table))
            batches.append(pa.nulls(len(source) - len(source.table), pa.large_string()))
        return pa.chunked_array(batches)

    def forget_questions(self) -> None:
        """Free the memory of `questions` and `images`, which only start-up needs."""
        self.images = [SourceImages() for _ in self.images]
        vars(self).pop("questions", None)

    @cached_property
    def token_bounds(self) -> np.ndarray:
        """For each examined row, a length in tokens that its prompt cannot exceed, since a token is at least a byte.

        bound = bytes of text * most uses of one placeholder + messages * the templates' tokens for each message
              + the images' tokens
        """
        bounds = []
        for start, source, roles in zip(self.starts, self.sources, self.roles, strict=False):
            texts = self.questions.slice(start, len(source))
            repeats = max(map(placeholders(roles.settings.prompt_template).count, roles.template_columns), default=1)
            sizes = pc.binary_length(texts).fill_null(0).to_numpy()
            messages = pc.count_substring(texts, SEPARATOR).fill_null(0).to_numpy() + 1
            bounds.append(sizes * repeats + messages * self._overhead(roles))
        return np.concatenate(bounds) + np.ceil(self.image_tokens * (1 + ESTIMATE_ERROR)).astype(int)

    @cached_property
    def image_tokens(self) -> np.ndarray:
        """For each examined row, about how many tokens its images take."""
        shown = {
            start + index: sizes for start, images in self._images_by_start for index, sizes in images.sizes.items()
        }
        first_row = {size: row for row, sizes in reversed(shown.items()) for size in sizes}

        def measure(size: Size) -> int:
            try:
                return self.builder.template.processor.length(size)
            except BadImage as error:
                raise UserError(f"{self.raw_row(first_row[size]).where}: an image cannot be used: {error}") from None

        tokens = np.zeros(len(self), np.int64)
        if shown:
            lengths = estimate_lengths(self.builder.template.processor, first_row, measure)
            tokens[list(shown)] = [sum(map(lengths.__getitem__, sizes)) for sizes in shown.values()]
        return tokens

    @property
    def _images_by_start(self) -> Iterator[tuple[int, SourceImages]]:
        return zip(self.starts, self.images, strict=False)

    def _overhead(self, roles: ColumnRoles) -> int:
        """Return the most tokens that the templates add to one message."""
        probe = dict.fromkeys(roles.template_columns.values(), "x")
        limit, template = self.builder.settings.max_prompt_length, self.builder.template
        try:
            messages = roles.unmarked_messages(probe)
            prompts = [
                template.encode(messages, variables=variables, limit=limit)[1]
                for variables in [{}, *self.variable_sets]
            ]
        except BadRow:  # the template needs more than one plain turn, so only real rows can tell
            return limit
        return max(len(ids) if ids else limit for ids in prompts) + TOKEN_SLACK

    @cached_property
    def variable_sets(self) -> list[dict[str, Any]]:
        """The distinct sets of variables that rows give the chat template, up to one more than `MAX_VARIABLE_SETS`."""
        found: list[dict[str, Any]] = []
        for row in self.one_of_each_kind or [0]:
            if (variables := self.builder.variables(self.raw_row(row))) and variables not in found:
                found.append(variables)
            if len(found) > MAX_VARIABLE_SETS:
                break
        return found

    @property
    def may_exceed_token_bounds(self) -> bool:
        """True if tools, tool calls, thinking or variables may make a prompt longer than `token_bounds` says."""
        if self.builder.settings.routing or len(self.variable_sets) > MAX_VARIABLE_SETS:
            return True
        return any(
            "tools" in table.columns
            or any(_has_text_beside_content(table, column) for column in roles.template_columns.values())
            for table, roles in zip(self.tables, self.roles, strict=True)
        )

    @cached_property
    def data_sources(self) -> np.ndarray:
        """The name of each row's data source, before any transform. None where only the transform can tell."""
        parts = []
        for source, roles in zip(self.sources, self.roles, strict=True):
            if (column := roles.source_column) and column in source.table.columns:
                for number, cells in enumerate(source.table.batches(column)):
                    _, offsets, codes = np.unique(row_codes([cells]), return_index=True, return_inverse=True)
                    names = map(roles.data_source, source.table.batch_values(column, number, offsets))
                    parts.append(np.array(list(names), object)[codes])
                # A generator's unexamined rows have the data source of its last examined one.
                parts.append(np.repeat(parts[-1][-1:], len(source) - len(source.table)))
            else:
                name = None if column else roles.data_source(None)  # a column that the table lacks is the transform's
                parts.append(np.repeat(np.array([name], object), len(source)))
        return np.concatenate(parts)


def _filled_rows(table: Table, column: str) -> Iterator[dict[str, Any]]:
    """Yield the rows in which the column is not blank."""
    for number, cells in enumerate(table.batches(column)):
        if cells.null_count < len(cells):
            values = enumerate(table.batch_values(column, number), number * BATCH_ROWS)
            yield from (table.row(index) for index, value in values if not is_blank(value))


def _has_text_beside_content(table: Table, column: str) -> bool:
    """Say whether messages have tool calls or thinking, as a field of their Arrow type or as a key in saved text."""
    # "thinking" is a common word, so it counts only as a key: `"thinking":` in text, `thinking: string` in a type.
    key = r"""tool_calls|reasoning_content|thinking(?:\\?["']:|: (?:(?:large_)?string|struct))"""
    members = (member for cells in table.batches(column) for member in split_by_type(cells))
    return any(re.search(key, str(member.type)) or count_matches(member, key) for member in members)
