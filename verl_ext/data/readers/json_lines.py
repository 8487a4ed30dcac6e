"""The fast path for JSONL: a sound file with one object on each line is parsed in batches.

It reports no errors. At the first doubt it gives up, and `json_files.py` reads the file and names the faulty line.
"""

import codecs
import json
from collections.abc import Iterator
from typing import Any

import msgspec

from verl_ext.data.json_table import JsonBatch, JsonTable, json_batch, json_table
from verl_ext.data.table import BATCH_ROWS, MAX_ROW_BYTES


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a key occurs twice in one object")
    return result


DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)
"""Defines what a row means: Python's own parser, which here refuses an object with a repeated key."""
_FAST_DECODER = msgspec.json.Decoder()


def read_json_lines(name: str, content: bytes) -> JsonTable | None:
    """Return the rows, or None unless there are several, each a valid object on a line of its own."""
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    numbers = [number for number, line in enumerate(lines, 1) if line and not line.isspace()]
    if len(numbers) < 2 or max(map(len, lines)) > MAX_ROW_BYTES:
        return None
    try:
        return json_table(name, _batches(lines, numbers), "line")
    except (ValueError, RecursionError):
        return None


def _batches(lines: list[bytes], numbers: list[int]) -> Iterator[JsonBatch]:
    for start in range(0, len(numbers), BATCH_ROWS):
        batch = numbers[start : start + BATCH_ROWS]
        documents = [lines[number - 1] for number in batch]
        rows = _parse(documents)
        if set(map(type, rows)) != {dict}:
            raise ValueError("a row is no object")
        yield json_batch(batch, documents, rows)


def _parse(documents: list[bytes]) -> list[Any]:
    """Return what `DECODER` reads in each document. msgspec is used where it is certain to agree, being faster."""
    try:
        rows = list(map(_FAST_DECODER.decode, documents))
        # msgspec silently drops a repeated key, which shows as a missing colon when the rows are encoded again.
        # An escaped colon in the text would come back as a plain one, and could hide that.
        text = b"".join(documents)
        if (
            b"\\u003a" not in text
            and b"\\u003A" not in text
            and msgspec.json.encode(rows).count(b":") == text.count(b":")
        ):
            return rows
    except msgspec.DecodeError:  # it also refuses some things that Python writes, such as NaN
        pass
    return [DECODER.decode(document.decode()) for document in documents]
