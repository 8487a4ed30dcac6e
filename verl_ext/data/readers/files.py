"""Has moved to `verl_ext.data.sources`."""

from importlib import import_module
from typing import Any


def read_tables(entries: list[str], *_: Any) -> Any:
    sources = import_module("verl_ext.data.sources")
    return sources.open_sources(entries, sources.SourceContext())
