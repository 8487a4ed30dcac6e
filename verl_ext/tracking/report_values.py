"""Shortening numbers, texts and lists for the report."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

from verl_ext.core.images import MARK
from verl_ext.tracking.history import is_finite

T = TypeVar("T")


def short_number(value: Any) -> float | None:
    """Round to six significant digits, except from a million up. Return None for anything but a finite number."""
    if not is_finite(value):
        return None
    if value % 1 == 0 and abs(value) < 1e15:
        return int(value)
    short = f"{value:.5e}"
    # The page rounds again, and a final 5 could then go the wrong way: 2.4749999 to 2.475, and on to 2.48.
    ends_in_five = short.partition("e")[0].rstrip("0.").endswith("5")
    return float(value if ends_in_five or abs(value) >= 1e6 else short)


def short_text(value: Any, limit: int | None) -> str:
    """Shorten a text to about `limit` characters. The middle is cut, because an answer's result is at its end."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if limit is None or len(text) <= limit:
        return text
    start, stop = limit // 2, len(text) - (limit - limit // 2)
    for mark in MARK.finditer(text):  # An image is shown or left out whole.
        start = mark.end() if mark.start() < start < mark.end() else start
        stop = mark.start() if mark.start() < stop < mark.end() else stop
    return f"{text[:start]} [… {stop - start:,} characters left out …] {text[stop:]}" if start < stop else text


def evenly_spaced(items: Sequence[T], limit: int) -> Sequence[T]:
    """Return at most `limit` evenly spaced items, including the first and the last."""
    if len(items) <= limit:
        return items
    return [items[index * (len(items) - 1) // (limit - 1)] for index in range(limit)]
