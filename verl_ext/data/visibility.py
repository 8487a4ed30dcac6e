"""Points out columns that the model should see but would not, and answers that it would see but should not."""

import re
from collections.abc import Iterator
from typing import Any

from verl_ext.data.cells import as_text, decoded, normalise_name, parse_serialised
from verl_ext.data.media import is_media_name
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.truths import ANSWER_NAMES

SYSTEM_NAME = re.compile(r"(system|sys)(_?(prompt|message|instruction))?")
"""Names of a column with the system message, such as `system_prompt`."""
TASK_PART_NAME = re.compile(
    r"(answer_)?(choice|option|candidate|ending)s?(_?[a-j\d])?|[a-e]|op[a-e]|(sol|sentence)_?[12]"
    r"|(context|passage|paragraph|document|article|table|fact|input|instruction)s?"
    r"|ctx|story|background|evidence|premise|hypothesis|body|text|question|problem|query|history|code|starter_code|schema"
)
"""Names of a column with a part of the question, such as `choices`, `option_a`, `sentence1` or `context`."""
REVEALING_NAMES = {name for tier in ANSWER_NAMES for name in tier} | {"answers", "answer_key", "answerkey", "solutions"}
REVEALING_NAMES |= {"reward_model", "gold", "gold_answer", "reference", "reference_answer", "rationale", "explanation"}
"""Names of a column that gives the answer away."""


def unused_task_columns(roles: ColumnRoles, columns: list[str]) -> list[str]:
    """Return the columns that the model does not see, although their names suggest that they are part of the task."""
    unused = [column for column in columns if column not in (*roles.input_columns, roles.answer_column)]
    return [
        name
        for name in unused
        if SYSTEM_NAME.fullmatch(normalise_name(name))
        or TASK_PART_NAME.fullmatch(normalise_name(name))
        or is_media_name(name)
    ]


def unused_column_notes(roles: ColumnRoles, samples: dict[str, list[dict[str, Any]]]) -> Iterator[str]:
    """Yield notes on the columns whose text the prompt lacks. `samples` has, by column, some rows that fill it."""
    unseen = []
    for column, rows in samples.items():
        if all(_is_in_prompt(roles, row, column) for row in rows):
            continue
        if not SYSTEM_NAME.fullmatch(normalise_name(column)):
            unseen.append(column)
        elif not roles.system_column:
            yield f"the model does not see column '{column}'. To make it the system turn, set data.system_key={column}."
    if not unseen:
        return
    parts = [roles.settings.prompt_template or "{prompt}", *(f"{name.capitalize()}: {{{name}}}" for name in unseen)]
    note = (
        f"the model does not see column{'s' if unseen[1:] else ''} {', '.join(map(repr, unseen))}. "
        f"If the task needs that, set data.prompt_template=\"'{' '.join(parts)}'\"."
    )
    if name := next((name for name in unseen if isinstance(parse_serialised(samples[name][0][name]), list)), None):
        note += (
            f" For answers that are letters or positions, {{{name}|A}}, {{{name}|0}} or {{{name}|1}} labels the items."
        )
    yield note


def leak_warnings(roles: ColumnRoles, row: dict[str, Any]) -> Iterator[str]:
    """Warn if the prompt shows the answer. It is no error, since a task may show it as a target to reach."""
    for name, column in roles.template_columns.items():
        if name == "prompt":
            continue
        use = f"{{{name}}} in data.prompt_template"
        fix = f"Remove it, or write {{{{{name}}}}} for the literal text."
        value = parse_serialised(row.get(column))
        names = {normalise_name(str(key)) for key in [column, *(value if isinstance(value, dict) else ())]}
        if column == roles.answer_column:
            yield f"{use} shows the model the answer (column '{column}'). Is that meant? If not: {fix}"
        elif names & REVEALING_NAMES and not names >= {"label", "text"}:  # ARC's choices have a harmless `label`
            yield f"{use} shows the model column '{column}', which may give the answer away. If it does: {fix}"
    for key, input_column in {"data.prompt_key": roles.prompt_column, "data.system_key": roles.system_column}.items():
        if input_column and input_column == roles.answer_column:
            yield f"column '{input_column}' is the answer, and the model sees it. Check {key} and data.answer_key."


def _is_in_prompt(roles: ColumnRoles, row: dict[str, Any], column: str) -> bool:
    """Say whether the prompt already holds a cell's text. Very short texts do not count, as they occur by chance."""
    prompt = "\n".join(message["content"] for message in roles.unmarked_messages(row))
    texts = [text for text in _texts(parse_serialised(row[column])) if text]
    return not texts or (all(text in prompt for text in texts) and max(map(len, texts)) > 3)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value := decoded(value), list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    else:
        yield as_text(value).strip()
