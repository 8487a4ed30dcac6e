"""The text that each row puts into its prompt, found without a chat template or a tokenizer.

Rows with equal text are copies of one question, and the text's size bounds the prompt's length.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.core.errors import UserError
from verl_ext.data.messages import as_messages
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.table import BATCH_ROWS, Table, is_filled, turns_of
from verl_ext.data.template import labels, render

SEPARATOR = "\x1e"
"""Stands between the messages and between the columns of a question."""
ARROW_SEPARATOR = pa.scalar(SEPARATOR, pa.large_string())


class ShownColumn(NamedTuple):
    """A column whose cells may reach the model."""

    name: str
    is_prompt: bool
    """True for the column that may hold a conversation."""
    label: str | None
    """The first label of its items, if the prompt template lists them as in `{choices|A}`."""
    prefills: bool
    """True if a conversation may end with the assistant's turn."""


def column_texts(table: Table, column: ShownColumn) -> Iterator[pa.Array]:
    """Yield the text of each cell, in batches."""
    for number, cells in enumerate(table.batches(column.name)):
        texts = None if table.encoded else plain_texts(cells, column)
        if texts is None:
            encoded = []
            for index, value in enumerate(table.values(cells), number * BATCH_ROWS):
                try:
                    encoded.append(_cell_text(value, column).encode())
                except UnicodeEncodeError as error:
                    raise UserError(f"{table.where(index)}: {error}") from None
            texts = pa.array(encoded, pa.large_string())
        yield texts


def question_texts(
    table: Table,
    roles: ColumnRoles,
    transformed: bool,
    read_column: Callable[[Table, ShownColumn], Iterator[pa.Array]] = column_texts,
) -> Iterator[pa.Array]:
    """Yield the text of each row, in batches."""
    names, prompt = roles.shown, roles.fields.get("prompt")
    if transformed:  # a transform may build the shown columns from any others
        names, prompt = names if {*names} <= {*table.columns} else table.columns, None
    first_labels = {roles.fields[name]: first for name, first in labels(roles.settings.prompt_template).items()}
    columns = [
        ShownColumn(name, name == prompt, first_labels.get(name), roles.settings.continue_final_message)
        for name in names
    ]
    for parts in zip(*(read_column(table, column) for column in columns), strict=True):
        yield parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, ARROW_SEPARATOR)


def plain_texts(cells: pa.Array, column: ShownColumn) -> pa.Array | None:
    """Return the texts of a batch of plain strings or plain conversations, and None for any other batch."""
    if not column.label and is_filled(cells):
        return cells.cast(pa.large_string())
    if (turns := turns_of(cells)) and "assistant" not in turns.last_roles:
        return pc.binary_join(turns.contents, ARROW_SEPARATOR)
    return None


def _cell_text(value: Any, column: ShownColumn) -> str:
    if not column.is_prompt:
        return render(value, column.label)
    return SEPARATOR.join(turn["content"] for turn in as_messages(value, column.name, column.prefills))
