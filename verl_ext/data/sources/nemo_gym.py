"""Files of NeMo Gym's rows, named `nemo-gym://PATH`. With a NeMo Gym server, every entry is read in this way."""

import json
from collections.abc import Iterator
from typing import Any

from verl_ext.compat.nemo_gym import ORIGINAL_ROW, REQUEST, SCHEME, prompt_of, tools_of
from verl_ext.core.errors import UserError
from verl_ext.core.values import plain
from verl_ext.data.cells import parse_serialised
from verl_ext.data.readers.json_files import JsonRecord, table_of_records
from verl_ext.data.sources.base import SourceContext, StoredSource, TaskSource
from verl_ext.data.table import Table


def open_nemo_gym(entry: str, context: SourceContext) -> list[TaskSource]:
    """Open what follows the scheme, and convert its rows. A source whose rows are in another format stays as it is."""
    from verl_ext.data.sources import open_sources  # That module imports this one.

    sources = open_sources([entry.removeprefix(f"{SCHEME}://")], context)
    return [
        StoredSource(table_of_records(source.name, _records(source.table), source.table.unit))
        if REQUEST in source.table.columns
        else source
        for source in sources
    ]


def _records(table: Table) -> Iterator[JsonRecord]:
    for index in range(len(table)):
        original = plain(table.row(index))
        request = original[REQUEST] = parse_serialised(original.get(REQUEST))
        try:
            row: dict[str, Any] = {"prompt": prompt_of(request), "tools": json.dumps(tools_of(request))}
        except ValueError as error:
            raise UserError(f"{table.where(index)}: {error}. Remove the row.") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{table.where(index)}: '{REQUEST}' is no request in OpenAI's Responses format ({error!r}). "
                'Write it as {"input": [{"role": "user", "content": "…"}]}.'
            ) from None
        row |= {
            "data_source": original.get("data_source") or SCHEME,
            "extra_info": {ORIGINAL_ROW: json.dumps(original)},
        }
        yield JsonRecord(table.line(index), json.dumps(row), row)
