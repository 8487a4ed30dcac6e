"""The text that each row puts into its prompt, found without a chat template or a tokenizer.

Rows with equal text are copies of one question, and the text's size bounds the prompt's length.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.core.errors import UserError
from verl_ext.data.messages import STARTS_LIKE_AN_OBJECT, as_messages
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.table import BATCH_ROWS, Table, contains, count_matches, is_list, is_text
from verl_ext.data.template import labels, render

SEPARATOR = "\x1e"
"""Stands between the messages and between the columns of a question."""
ARROW_SEPARATOR = pa.scalar(SEPARATOR, pa.large_string())


class InputColumn(NamedTuple):
    """A column whose cells may reach the model."""

    name: str
    is_prompt: bool
    """True for the column that may hold a conversation."""
    label: str | None
    """The first label of its items, if the prompt template lists them as in `{choices|A}`."""
    allows_prefill: bool
    """True if a conversation may end with the assistant's turn."""


def column_texts(table: Table, column: InputColumn) -> Iterator[pa.Array]:
    """Yield the text of each cell, in batches."""
    for number, cells in enumerate(table.batches(column.name)):
        # Arrow gives most texts at once. `offsets` are the cells that Python must read one by one.
        texts = plain_texts(cells, column)
        if texts is None:
            offsets = np.arange(len(cells))
        elif table.is_json:
            offsets = np.flatnonzero(_needs_parsing(cells, texts, column))
        else:
            offsets = np.arange(0)
        parsed = []
        for offset, value in zip(offsets.tolist(), table.batch_values(column.name, number, offsets), strict=True):
            try:
                parsed.append(_cell_text(value, column).encode())
            except UnicodeEncodeError as error:
                raise UserError(f"{table.where(number * BATCH_ROWS + offset)}: {error}") from None
        if texts is None:
            texts = pa.array(parsed, pa.large_string())
        elif parsed:
            texts = pc.replace_with_mask(texts, np.isin(np.arange(len(cells)), offsets), pa.array(parsed, texts.type))
        yield texts


def question_texts(
    table: Table,
    roles: ColumnRoles,
    transformed: bool,
    read_column: Callable[[Table, InputColumn], Iterator[pa.Array]] = column_texts,
) -> Iterator[pa.Array]:
    """Yield the text of each row, in batches. `transformed` says that the run has a `data.transform`."""
    names, prompt = roles.input_columns, roles.prompt_column
    if transformed:
        prompt = None  # before the transform, no cell need be a valid conversation
        if not set(names) <= set(table.columns):  # the transform builds the input columns, from any of the others
            names = table.columns
    first_labels = {
        roles.template_columns[name]: first for name, first in labels(roles.settings.prompt_template).items()
    }
    columns = [
        InputColumn(name, name == prompt, first_labels.get(name), roles.settings.continue_final_message)
        for name in names
    ]
    for parts in zip(*(read_column(table, column) for column in columns), strict=True):
        yield parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, ARROW_SEPARATOR)


def with_image_names(texts: Iterator[pa.Array], names: Mapping[int, str], rows: int) -> Iterator[pa.Array]:
    """Append to each text the names of its row's images, since the same question of another image is no copy."""
    for start in range(0, rows, BATCH_ROWS):
        batch = next(texts, None)  # there are none if the prompt template alone makes the text
        if not names and batch is not None:
            yield batch
            continue
        shown = pa.array([names.get(row, "") for row in range(start, min(start + BATCH_ROWS, rows))], pa.large_string())
        yield shown if batch is None else pc.binary_join_element_wise(batch, shown, pa.scalar("", shown.type))


def plain_texts(cells: pa.Array, column: InputColumn) -> pa.Array | None:
    """Return the texts of a batch of plain strings or plain conversations, and None for any other batch."""
    if is_text(cells.type):
        return cells.cast(pa.large_string()) if not column.label and _is_filled(cells) else None
    if not (is_list(cells.type) and pa.types.is_struct(message := cells.type.value_type)):
        return None
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    if not ({*message.names} >= {"role", "content"} and lengths.all()):
        return None
    roles, contents = (pc.struct_field(cells.flatten(), name) for name in ("role", "content"))
    ends = lengths.cumsum()
    if not (_is_filled(roles) and _is_filled(contents)) or "assistant" in roles.take(ends - 1).unique().to_pylist():
        return None
    contents = contents.cast(pa.large_string())
    if len(contents) == len(cells):  # one message each, which needs no copy
        return contents
    return pc.binary_join(pa.LargeListArray.from_arrays(np.append(0, ends), contents), ARROW_SEPARATOR)


def _is_filled(cells: pa.Array) -> bool:
    return count_matches(cells, r"\S") == len(cells)


def _needs_parsing(cells: pa.Array, texts: pa.Array, column: InputColumn) -> np.ndarray:
    """Say for each JSON cell whether `_cell_text` may give another text than `plain_texts` did.

    `_cell_text` parses conversations and cleans NULs and no-break spaces. Plain text from other formats skips that.
    The difference must stay, since which rows count as copies decides the held-out split.
    """
    if is_list(cells.type):
        return np.full(len(cells), not column.is_prompt)
    return contains(texts, rf"[\x00\xa0]|{STARTS_LIKE_AN_OBJECT}")


def _cell_text(value: Any, column: InputColumn) -> str:
    if not column.is_prompt:
        return render(value, column.label)
    return SEPARATOR.join(turn["content"] for turn in as_messages(value, column.name, column.allows_prefill))
