"""Checks every row at start-up. Arrow sorts the rows of a sound batch into kinds, and Python reads one of each."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.core.errors import UserError
from verl_ext.data.cells import BadRow, decoded, fold, is_blank, readable
from verl_ext.data.media import is_media_name
from verl_ext.data.messages import SPELLED_OUT, as_messages, conversation_in, role_of
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.table import BATCH_ROWS, Table, is_filled, is_list, is_text, matches, turns_of
from verl_ext.data.truths import FINAL_MARK, FINAL_NUMBER, HOLDERS, TIER_OF_PLACE

# The plainest conversations in JSON: text turns of known roles, the last of them the user's.
_CONTENT = r'"content": ?"(?:\\n| )*[!#-\[\]-~\pL](?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_TURN = rf'\{{(?:"role": ?"ROLE", ?{_CONTENT}|{_CONTENT}, ?"role": ?"ROLE")\}}'
PLAIN_JSON = rf"^\[(?:{_TURN.replace('ROLE', '(?:system|user|assistant)')}, ?)*{_TURN.replace('ROLE', 'user')}\]$"


Picks = Sequence[int] | np.ndarray | None
"""Rows of a batch in which `read` finds all that it would find in the others. None: every row must be read."""


class Check(NamedTuple):
    columns: list[str]
    pick: Callable[..., Picks]
    """Gets a batch of each column."""
    read: Callable[..., str | None]
    """Gets a value of each column. Raises BadRow, or may return a remark for the user."""


def check_table(table: Table, roles: ColumnRoles, notes: dict[str, str]) -> None:
    """Refuse the first faulty cell. `notes` gets each remark with the first place that it is about."""
    for columns, pick, read in _checks(roles, table.arrow.column_names):
        for number, batch in enumerate(zip(*map(table.batches, columns), strict=True)):
            picks = None if table.encoded else pick(*batch)
            values = (table.values(cells if picks is None else cells.take(picks)) for cells in batch)
            for offset, *row in zip(range(len(batch[0])) if picks is None else picks, *values, strict=True):
                try:
                    remark = read(*row)
                except BadRow as error:
                    raise UserError(f"{table.where(number * BATCH_ROWS + offset)}: {error}") from None
                if remark and remark not in notes:
                    notes[remark] = table.where(number * BATCH_ROWS + offset)


def _checks(roles: ColumnRoles, columns: list[str]) -> Iterator[Check]:
    for column in filter(is_media_name, columns):
        yield Check([column], _first_if(_is_empty), partial(roles.check_media, column))
    for name, column in roles.fields.items():
        if name == "prompt":
            yield Check([column], _first_if(_is_sound_prompt), partial(_read_prompt, column, roles.settings.prefills))
        else:
            yield Check([column], _first_if(_has_values), partial(_read_template_cell, roles, column))
    if roles.system:
        yield Check([roles.system], _first_if(lambda cells: is_text(cells.type)), partial(_read_system, roles.system))
    places = (*TIER_OF_PLACE, *HOLDERS) if roles.searches_truth else ()
    if answers := [column for column in columns if column == roles.answer or fold(column) in places]:
        yield Check(answers, partial(_pick_answers, roles, answers), partial(_read_answer, roles, answers))
    if roles.extra:
        yield Check([roles.extra], _first_if(_holds_objects), partial(_read_extra, roles, roles.extra))


def _first_if(is_sound: Callable[[pa.Array], bool]) -> Callable[[pa.Array], Picks]:
    return lambda cells: [0] if is_sound(cells) else None


def _first_of_each(kinds: np.ndarray) -> np.ndarray:
    return np.sort(np.unique(kinds, return_index=True)[1])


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


def _pick_answers(roles: ColumnRoles, columns: list[str], *batch: pa.Array) -> Picks:
    if roles.answer and _is_sound_answer(roles, batch[columns.index(roles.answer)]):
        return [0]
    if not roles.searches_truth:
        return None
    places = []
    for column, cells in zip(columns, batch, strict=True):
        if fold(column) not in HOLDERS:
            places.append(cells)
        elif pa.types.is_struct(cells.type):
            fields = zip(cells.type.names, cells.flatten(), strict=True)
            places += [child for name, child in fields if fold(f"{column}.{name}") in TIER_OF_PLACE]
        elif not _is_empty(cells):  # objects saved as text
            return None
    kinds = np.zeros(len(batch[0]), np.int64)  # a bit for each place that the row fills
    for cells in places:
        if is_text(cells.type):
            is_given = pc.match_substring_regex(cells, r"\S").fill_null(False)
        else:
            is_given = pc.invert(cells.is_null(nan_is_null=True))
        kinds = kinds * 2 + is_given.to_numpy(zero_copy_only=False)
    return _first_of_each(kinds)


def _is_sound_answer(roles: ColumnRoles, cells: pa.Array) -> bool:
    if not (field := roles.answer_field):
        marked = matches(cells, "####") and matches(cells, FINAL_MARK)
        return _has_values(cells) and (not marked or marked == matches(cells, FINAL_NUMBER))
    return pa.types.is_struct(cells.type) and field in cells.type.names and _has_values(pc.struct_field(cells, field))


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


def _read_answer(roles: ColumnRoles, columns: list[str], *values: Any) -> str | None:
    column, truth = roles.find_truth(dict(zip(columns, values, strict=True)))
    if column != roles.answer_place:
        return (
            f"the answer is '{column}' in rows like this{f', which lack {roles.answer_place}' if roles.answer else ''}."
        )
    if not roles.answer_field and isinstance(truth, str) and "####" in truth and re.search(FINAL_MARK, truth):
        return f"what follows '####' in '{column}' is no number, so the whole text is the truth in rows like this."
    return None


def _read_extra(roles: ColumnRoles, column: str, value: Any) -> None:
    roles.extra_info({column: value})
