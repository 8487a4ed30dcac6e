"""The variables that a row gives the chat template: TRL's `chat_template_kwargs` and verl's `enable_thinking`."""

import json
from contextlib import suppress
from typing import Any

from verl_ext.data.cells import BadRow, as_object, as_text, decoded, normalise_name, without_nulls
from verl_ext.data.truths import is_missing

KWARGS, THINKING = "chat_template_kwargs", "enable_thinking"
RESERVED = frozenset(
    {"conversation", "messages", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize"}
    | {"padding", "truncation", "max_length", "tokenizer_kwargs"}
    | {"return_tensors", "return_dict", "return_assistant_tokens_mask"}
)
"""Arguments of transformers' `apply_chat_template` that are no variables of the template."""
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def gives_variables(column: str) -> bool:
    """Say whether a column holds variables, perhaps flattened as in `chat_template_kwargs.enable_thinking`."""
    return normalise_name(column).partition(".")[0] == KWARGS or normalise_name(column) == THINKING


def row_variables(row: dict[str, Any]) -> dict[str, Any]:
    """Return the variables that a row sets. A null sets nothing, since parquet pads absent keys with nulls."""
    from_own_columns: dict[str, Any] = {}
    from_kwargs: dict[str, Any] = {}
    for column, value in row.items():
        if not gives_variables(str(column)) or is_missing(value):
            continue
        if normalise_name(column) == KWARGS:
            from_kwargs |= without_nulls(decoded(as_object(value, column, '{"enable_thinking": false}')))
        else:
            name = column.partition(".")[2] or THINKING
            from_own_columns[name] = value if name == THINKING else _parse_scalar(decoded(value))
    variables = {str(name): value for name, value in (from_own_columns | from_kwargs).items() if not _is_nan(value)}
    if reserved := sorted(variables.keys() & RESERVED):
        raise BadRow(f"'{KWARGS}' sets '{reserved[0]}', which is no variable of a chat template. Remove it.")
    if THINKING in variables:  # templates test `is false`, so 0 and "False" must become a real boolean
        if (text := as_text(variables[THINKING]).strip().lower()) not in _BOOLEANS:
            raise BadRow(f"'{THINKING}' is '{text:.80}'. Make it true or false.")
        variables[THINKING] = _BOOLEANS[text]
    return variables


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and is_missing(value)


def _parse_scalar(value: Any) -> Any:
    """Parse a number or a boolean that is saved as text, as every value in a CSV file is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return value
