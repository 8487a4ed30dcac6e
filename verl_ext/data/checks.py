"""Checks every row at start-up. Arrow vouches for sound batches of the usual types; Python reads only the others."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.core.errors import UserError
from verl_ext.data.cells import BadRow, decoded, is_blank, readable
from verl_ext.data.media import is_media_name
from verl_ext.data.messages import SPELLED_OUT, as_messages, conversation_in, role_of
from verl_ext.data.roles import FINAL_MARK, FINAL_NUMBER, ColumnRoles
from verl_ext.data.table import BATCH_ROWS, Table, is_filled, is_list, is_text, matches, turns_of

# The plainest conversations in JSON: text turns of known roles, the last of them the user's.
_CONTENT = r'"content": ?"(?:\\n| )*[!#-\[\]-~\pL](?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_TURN = rf'\{{(?:"role": ?"ROLE", ?{_CONTENT}|{_CONTENT}, ?"role": ?"ROLE")\}}'
PLAIN_JSON = rf"^\[(?:{_TURN.replace('ROLE', '(?:system|user|assistant)')}, ?)*{_TURN.replace('ROLE', 'user')}\]$"


class Check(NamedTuple):
    column: str
    is_sound: Callable[[pa.Array], bool]
    """True only if `read` would find nothing in these cells that it does not find in the first."""
    read: Callable[[Any], str | None]
    """Raises BadRow, or may return a remark for the user."""


def check_table(table: Table, roles: ColumnRoles, notes: dict[str, str]) -> None:
    """Refuse the first faulty cell. `notes` gets each remark with the first place that it is about."""
    for column, is_sound, read in _checks(roles, table.arrow.column_names):
        for number, cells in enumerate(table.batches(column)):
            if not table.encoded and is_sound(cells):
                cells = cells[:1]
            for index, value in enumerate(table.values(cells), number * BATCH_ROWS):
                try:
                    remark = read(value)
                except BadRow as error:
                    raise UserError(f"{table.where(index)}: {error}") from None
                if remark and remark not in notes:
                    notes[remark] = table.where(index)


def _checks(roles: ColumnRoles, columns: list[str]) -> Iterator[Check]:
    for column in filter(is_media_name, columns):
        yield Check(column, _is_empty, partial(roles.check_media, column))
    for name, column in roles.fields.items():
        if name == "prompt":
            yield Check(column, _is_sound_prompt, partial(_read_prompt, column, roles.settings.prefills))
        else:
            yield Check(column, _has_values, partial(_read_template_cell, roles, column))
    if roles.system:
        yield Check(roles.system, lambda cells: is_text(cells.type), partial(_read_system, roles.system))
    if roles.answer:
        yield Check(roles.answer, partial(_is_sound_answer, roles), partial(_read_answer, roles, roles.answer))
    if roles.extra:
        yield Check(roles.extra, _holds_objects, partial(_read_extra, roles, roles.extra))


def _is_empty(cells: pa.Array) -> bool:
    return cells.null_count == len(cells) or (is_list(cells.type) and not len(cells.flatten()))


def _has_values(cells: pa.Array) -> bool:
    if is_list(cells.type):
        return pc.min(pc.list_value_length(cells).fill_null(0)).as_py() > 0 and _has_values(cells.flatten())
    return is_filled(cells) or (pa.types.is_integer(cells.type) and not cells.null_count)


def _holds_objects(cells: pa.Array) -> bool:
    return pa.types.is_struct(cells.type) or _is_empty(cells) or matches(cells, r"(?s)^\{.*\}$") == len(cells)


def _is_sound_prompt(cells: pa.Array) -> bool:
    if turns := turns_of(cells):
        if any(map(is_media_name, cells.type.value_type.names)):
            return False
        return "assistant" not in map(role_of, turns.last_roles)
    return matches(cells, PLAIN_JSON) == len(cells) if matches(cells, SPELLED_OUT) else is_filled(cells)


def _is_sound_answer(roles: ColumnRoles, cells: pa.Array) -> bool:
    if not (field := roles.answer_field):
        marked = matches(cells, "####") and matches(cells, FINAL_MARK)
        return _has_values(cells) and (not marked or marked == matches(cells, FINAL_NUMBER))
    if not pa.types.is_struct(cells.type):
        return False
    return not roles.needs_answer or (field in cells.type.names and _has_values(pc.struct_field(cells, field)))


def _read_prompt(column: str, prefills: bool, value: Any) -> str | None:
    conversation = conversation_in(value := decoded(value))
    as_messages(conversation, column, prefills)
    return None if conversation is value else f"'{column}' is a conversation saved as text, and is read as messages."


def _read_template_cell(roles: ColumnRoles, column: str, value: Any) -> str | None:
    if is_blank(roles.template_cell({column: value}, column)):
        return f"'{column}' is empty, so data.prompt_template gets no text from it in rows like this."
    return None


def _read_system(column: str, value: Any) -> None:
    readable(value, column)


def _read_answer(roles: ColumnRoles, column: str, value: Any) -> str | None:
    truth = roles.ground_truth({column: value})
    if not roles.answer_field and isinstance(truth, str) and re.search(FINAL_MARK, truth):
        return f"what follows '####' in '{column}' is no number, so the whole text is the truth in rows like this."
    return None


def _read_extra(roles: ColumnRoles, column: str, value: Any) -> None:
    roles.extra_info({column: value})
