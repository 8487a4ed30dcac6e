"""Checks every row at start-up. Arrow sorts the rows of a sound batch into kinds, and Python reads one of each."""

from collections.abc import Callable, Hashable, Iterator, Sequence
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
from verl_ext.data.template_variables import gives_variables, row_variables
from verl_ext.data.truths import FINAL_MARK, FINAL_NUMBER, HOLDERS, TIER_OF_PLACE, has_final_mark

# The plainest conversations in JSON: text turns of known roles, the last of them the user's.
_CONTENT = r'"content": ?"(?:\\n| )*[!#-\[\]-~\pL](?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_TURN = rf'\{{(?:"role": ?"ROLE", ?{_CONTENT}|{_CONTENT}, ?"role": ?"ROLE")\}}'
PLAIN_JSON = rf"^\[(?:{_TURN.replace('ROLE', '(?:system|user|assistant)')}, ?)*{_TURN.replace('ROLE', 'user')}\]$"


Picks = Sequence[int] | np.ndarray | None
"""Rows of a batch in which `read` finds all that it would find in the others. None: every row must be read."""


class Finding(NamedTuple):
    remark: str | None = None
    """For the user."""
    kind: Hashable = None
    """The same for rows that a chat template treats alike."""


class Check(NamedTuple):
    columns: list[str]
    pick: Callable[..., Picks]
    """Gets a batch of each column."""
    read: Callable[..., Finding | None]
    """Gets a value of each column. Raises BadRow."""


def check_table(table: Table, roles: ColumnRoles, notes: dict[str, str]) -> list[int]:
    """Refuse the first faulty cell, and return a row of each kind. `notes` gets each remark with its first place."""
    kinds: dict[Hashable, int] = {}
    for columns, pick, read in _checks(roles, table.arrow.column_names):
        for number, batch in enumerate(zip(*map(table.batches, columns), strict=True)):
            picks = None if table.encoded else pick(*batch)
            values = (table.values(cells if picks is None else cells.take(picks)) for cells in batch)
            for offset, *row in zip(range(len(batch[0])) if picks is None else picks, *values, strict=True):
                index = number * BATCH_ROWS + int(offset)
                try:
                    finding = read(*row)
                except BadRow as error:
                    raise UserError(f"{table.where(index)}: {error}") from None
                if finding:
                    kinds.setdefault(finding.kind, index)
                    if finding.remark and finding.remark not in notes:
                        notes[finding.remark] = table.where(index)
    return sorted(set(kinds.values()))


def _checks(roles: ColumnRoles, columns: list[str]) -> Iterator[Check]:
    for column in filter(is_media_name, columns):
        yield Check([column], _first_if(_is_empty), partial(roles.check_media, column))
    for name, column in roles.fields.items():
        if name == "prompt":
            yield Check([column], _pick_prompts, partial(_read_prompt, column, roles.settings.continue_final_message))
        else:
            yield Check([column], _first_if(_has_values), partial(_read_template_cell, roles, column))
    if roles.system:
        yield Check([roles.system], _pick_systems, partial(_read_system, roles.system))
    if variables := list(filter(gives_variables, columns)):
        yield Check(variables, _pick_distinct, partial(_read_variables, variables))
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


def _are_given(cells: pa.Array) -> np.ndarray:
    if is_text(cells.type):
        return pc.match_substring_regex(cells, r"\S").fill_null(False).to_numpy(zero_copy_only=False)
    return ~cells.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def _are_calls(cells: pa.Array) -> np.ndarray:
    return pc.list_value_length(cells).fill_null(0).to_numpy() > 0 if is_list(cells.type) else _are_given(cells)


def _pick_prompts(cells: pa.Array) -> Picks:
    """One for each sequence of roles."""
    if turns := turns_of(cells):
        fields = cells.type.value_type.names
        if any(map(is_media_name, fields)) or "assistant" in map(role_of, turns.last_roles):
            return None
        roles = pc.struct_field(cells.flatten(), "role").cast(pa.string())
        if "tool_calls" in fields:
            roles = pc.if_else(_are_calls(pc.struct_field(cells.flatten(), "tool_calls")), "calls", roles)
        return _pick_distinct(pc.binary_join(pa.LargeListArray.from_arrays(turns.contents.offsets, roles), " "))
    if not matches(cells, SPELLED_OUT):
        return [0] if is_filled(cells) else None
    if matches(cells, PLAIN_JSON) < len(cells):
        return None
    return _pick_distinct(pc.replace_substring_regex(cells, _CONTENT, ""))


def _pick_systems(cells: pa.Array) -> Picks:
    return _first_of_each(_are_given(cells)) if is_text(cells.type) else None


def _pick_distinct(*batch: pa.Array) -> Picks:
    kinds, pending = np.zeros(len(batch[0]), np.int64), list(batch)
    while pending:
        if pa.types.is_struct((cells := pending.pop()).type):
            pending += cells.flatten()
        elif pa.types.is_nested(cells.type):
            return None
        elif cells.null_count < len(cells):
            codes = cells.dictionary_encode().indices.fill_null(-1).to_numpy() + 1
            kinds = np.unique(kinds * (len(cells) + 1) + codes, return_inverse=True)[1]
    return _first_of_each(kinds)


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
        kinds = kinds * 2 + _are_given(cells)
    return _first_of_each(kinds)


def _is_sound_answer(roles: ColumnRoles, cells: pa.Array) -> bool:
    if not (field := roles.answer_field):
        marked = matches(cells, "####") and matches(cells, FINAL_MARK)
        return _has_values(cells) and (not marked or marked == matches(cells, FINAL_NUMBER))
    return pa.types.is_struct(cells.type) and field in cells.type.names and _has_values(pc.struct_field(cells, field))


def _read_prompt(column: str, prefills: bool, value: Any) -> Finding:
    conversation = conversation_in(value := decoded(value))
    messages = as_messages(conversation, column, prefills)
    remark = None if conversation is value else f"'{column}' is a conversation saved as text, and is read as messages."
    return Finding(remark, tuple((message["role"], bool(message.get("tool_calls"))) for message in messages))


def _read_template_cell(roles: ColumnRoles, column: str, value: Any) -> Finding | None:
    if is_blank(roles.template_cell({column: value}, column)):
        return Finding(f"'{column}' is empty, so data.prompt_template gets no text from it in rows like this.")
    return None


def _read_system(column: str, value: Any) -> Finding:
    return Finding(kind=("system", is_blank(readable(value, column))))


def _read_variables(columns: list[str], *values: Any) -> Finding | None:
    if not (variables := row_variables(dict(zip(columns, values, strict=True)))):
        return None
    remark = f"the chat template gets the variables in {' and '.join(map(repr, columns))}."
    return Finding(remark, ("variables", hash(repr(variables))))


def _read_answer(roles: ColumnRoles, columns: list[str], *values: Any) -> Finding | None:
    place, truth = roles.find_truth(dict(zip(columns, values, strict=True)))
    if place != roles.answer_place:
        reason = f", which lack '{roles.answer_place}'" if roles.answer else ""
        return Finding(f"the answer is '{place}' in rows like this{reason}.")
    if not roles.answer_field and isinstance(truth, str) and has_final_mark(truth):
        return Finding(
            f"what follows '####' in '{place}' is no number, so the whole text is the truth in rows like this."
        )
    return None


def _read_extra(roles: ColumnRoles, column: str, value: Any) -> None:
    roles.extra_info({column: value})
