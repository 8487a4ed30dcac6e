"""The fast path for JSONL: a sound file with one object on each line is parsed in batches.

It reports no errors. At the first doubt it gives up, and `json_files.py` reads the file and names the faulty line.
"""

import codecs
import gc
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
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
_BLOCK_BYTES = 1 << 20


def read_json_lines(name: str, content: bytes) -> JsonTable | None:
    """Return the rows, or None unless there are several, each a valid object on a line of its own."""
    was_collecting = gc.isenabled()
    gc.disable()  # parsed JSON has no cycles, and searching millions of objects for them is slow
    try:
        table = json_table(name, _batches(_lines(content)), "line")
    except (ValueError, RecursionError):
        return None
    finally:
        if was_collecting:
            gc.enable()
    return table if len(table) > 1 else None


def _lines(content: bytes) -> Iterator[bytes]:
    """Split the file a block at a time, since a list of all its lines would be a second copy."""
    file = io.BytesIO(content)
    file.seek(len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0)
    while block := file.read(_BLOCK_BYTES) + file.readline():
        yield from block.splitlines()


def _batches(lines: Iterable[bytes]) -> Iterator[JsonBatch]:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line and not line.isspace())
    while batch := list(islice(filled, BATCH_ROWS)):
        numbers, documents = zip(*batch, strict=True)
        if max(map(len, documents)) > MAX_ROW_BYTES:
            raise ValueError("a row is too long")
        rows = _parse(documents)
        if set(map(type, rows)) != {dict}:
            raise ValueError("a row is no object")
        yield json_batch(numbers, documents, rows)


def _parse(documents: Sequence[bytes]) -> list[Any]:
    """Return what `DECODER` reads in each document. msgspec is used where it is certain to agree, being faster."""
    try:
        rows = list(map(_FAST_DECODER.decode, documents))
        # msgspec silently drops a repeated key, which shows as a missing colon when the rows are encoded again.
        # An escaped colon in the text would come back as a plain one, and could hide that.
        text = b"".join(documents)
        has_escaped_colon = b"\\u003" in text and (b"\\u003a" in text or b"\\u003A" in text)  # mostly one search
        if not has_escaped_colon and msgspec.json.encode(rows).count(b":") == text.count(b":"):
            return rows
    except msgspec.DecodeError:  # it also refuses some things that Python writes, such as NaN
        pass
    return [DECODER.decode(document.decode()) for document in documents]
