"""Reads the value of one cell, whichever way the file's writer stored it."""

import ast
import json
import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

STRING_OR_BRACE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\}""")
"""The end of an item in a printed array: a whole quoted string, or the `}` of a dict."""
NEXT_ITEM = re.compile(r"""\s+['"{]""")
"""Space and then the start of another item, with no comma between, as after `'a'` in `['a' 'b']`."""


class BadRow(ValueError):
    """A fault in one row. The caller that knows the row's file and line adds them to the message."""


@lru_cache(maxsize=1024)
def normalise_name(heading: str) -> str:
    """Normalise a column's name for comparison, so that `Final Answer` equals `final_answer`."""
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


def decoded(value: Any) -> Any:
    """Turn bytes that are valid UTF-8 into text, at any depth. Some parquet writers store strings as bytes."""
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    if isinstance(value, list):
        return list(map(decoded, value))
    return {key: decoded(item) for key, item in value.items()} if isinstance(value, dict) else value


def without_nulls(value: Any) -> Any:
    """Remove the keys whose value is null. Parquet pads each object in a column with the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def readable(value: Any, column: str) -> Any:
    """Return the value with its bytes decoded, and refuse bytes that are not text."""
    if isinstance(value := decoded(value), bytes):
        raise BadRow(f"'{column}' holds bytes that are not UTF-8 text. Save it as text.")
    return value


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    """Say whether a value holds no visible text, at any depth."""
    if isinstance(value, list | dict):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return not as_text(value).strip()


def as_text(value: Any) -> str:
    """Return the text that a value stands for in a prompt or an answer. Null is the empty text, and 7.0 is `7`."""
    if is_null(value):
        return ""
    if isinstance(value, float):  # a column of integers turns into floats on its way through a data frame
        return np.format_float_positional(value, trim="-")
    # Pasted text brings no-break spaces and exports bring NULs: they are invisible, but change the tokens.
    return str(decoded(value)).replace("\xa0", " ").replace("\0", "")


def parse_serialised(value: Any) -> Any:
    """Parse text that holds a list or an object, as JSON or as a Python literal. Return other values unchanged."""
    text = decoded(value) if isinstance(value, bytes) else value
    if not isinstance(text, str):
        return value
    text = text.strip()
    if not (text.startswith(("[", "{")) and text.endswith(("]", "}"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # Put in the commas that NumPy leaves out when it prints an array, as pandas does for lists that came from parquet.
    source = STRING_OR_BRACE.sub(lambda item: f"{item[0]}," if NEXT_ITEM.match(text, item.end()) else item[0], text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(result := ast.literal_eval(source), list | dict):
            return result
    return value


def as_object(value: Any, column: str, example: str) -> dict[str, Any]:
    """Return a cell as a dict, which is empty for a blank cell. `example` goes into the error for any other value."""
    if isinstance(value := parse_serialised(value), dict):
        return value
    if isinstance(value, list) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in value):  # Arrow's map
        return dict(value)
    if as_text(value).strip() not in ("", "null"):
        raise BadRow(f"'{column}' must hold named values, such as {example}.")
    return {}
