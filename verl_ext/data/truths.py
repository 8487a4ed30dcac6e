"""Finds a row's ground truth, and cleans the answer of a flat file: one with plain columns, not verl's schema."""

import re
from collections.abc import Collection
from typing import Any

from verl_ext.data.cells import BadRow, as_text, decoded, is_null, normalise_name, parse_serialised, readable

VERL_TRUTH = "reward_model.ground_truth"
# Within a tier two matches are ambiguous; a later tier counts only when the earlier ones have none.
ANSWER_NAMES = [
    (VERL_TRUTH,),
    ("ground_truth", "answer", "final_answer", "expected_answer", "correct_answer"),
    ("solution", "target", "label", "output", "expected"),
]
OBJECT_COLUMNS = ("reward_model", "extra_info")
"""The columns that hold objects, one of whose fields may be the ground truth."""
_PLACES = [
    ANSWER_NAMES[0],
    [f"reward_model.{name}" for name in ANSWER_NAMES[1]],
    ANSWER_NAMES[1],
    [f"extra_info.{name}" for name in ANSWER_NAMES[1]],
    [f"reward_model.{name}" for name in ANSWER_NAMES[2]],
    ANSWER_NAMES[2],
]
RANK_OF_PLACE = {place: rank for rank, places in enumerate(_PLACES) for place in places}
"""For each `column` or `column.field` that may hold the truth, its rank in the search. The lowest rank wins."""

NUMBER = r"[-+−]?[$€£]?-?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+|/\d+|%)?"
"""A number as people write one: `-7`, `$1,200.50`, `.5`, `1e-3`, `3/4` or `12%`."""
# The end of a worked solution in the manner of GSM8K. Arrow reads this pattern too, so it must suit RE2.
FINAL_NUMBER = rf"(?:^|\s)#### *({NUMBER})\s*$"
INDENTED = re.compile(rf"\n*(\t|  )(?!\s*{NUMBER}\s*$)")
"""The start of an indented answer other than a lone number. It is probably code, so its indentation is kept."""


def is_missing(value: Any) -> bool:
    """Say whether a value is null or blank text. An empty list, 0 and false are real answers."""
    return is_null(value) or (isinstance(value, str | bytes) and not as_text(value).strip())


def flat_truth(value: Any) -> Any:
    """Return a flat file's answer as text. Of a worked solution that ends in `#### 42`, only the number counts."""
    if value is None or isinstance(value, bool | list | dict):
        return value
    text = as_text(value)
    if "####" in text and (final := re.search(FINAL_NUMBER, text)):
        return final[1].replace(",", "")
    return text if INDENTED.match(text) else text.strip()


def has_final_mark(text: str) -> bool:
    """Say whether the last line has `####` with something after it."""
    return re.search(r"(?:^|\s)#### *\S", text.rstrip().rpartition("\n")[2]) is not None


def field_of(named: Any, field: str) -> Any:
    """Look up a field in any letter case. A dot leads into a nested object, unless a key itself has that dot."""
    if not isinstance(named, dict):
        return None
    key = (
        field
        if field in named
        else next((key for key in named if normalise_name(str(key)) == normalise_name(field)), None)
    )
    if key is not None or "." not in field:
        return named.get(key)
    outer, _, inner = field.partition(".")
    return field_of(parse_serialised(field_of(named, outer)), inner)


def search_truth(row: dict[str, Any], excluded: Collection[str | None]) -> tuple[str, Any] | None:
    """Search a row for an answer under one of the usual names. Return its `column` or `column.field`, and its value."""
    values: dict[str, Any] = {}
    for column, value in row.items():
        if normalise_name(str(column)) in OBJECT_COLUMNS and isinstance(named := parse_serialised(value), dict):
            values |= {f"{column}.{key}": item for key, item in named.items()}
        elif column not in excluded:
            values[str(column)] = value
    ranks = {
        place: RANK_OF_PLACE[normalise_name(place)]
        for place, value in values.items()
        if normalise_name(place) in RANK_OF_PLACE and not is_missing(value)
    }
    if not ranks:
        return None
    best = min(ranks.values())
    place, *others = (place for place, rank in ranks.items() if rank == best)
    if others:
        raise BadRow(f"the answer could be in '{place}' or '{others[0]}'. Choose with data.answer_key.")
    if normalise_name(place) == VERL_TRUTH:  # verl passes this value to the reward as it is
        return place, decoded(values[place])
    return place, flat_truth(readable(values[place], place))
