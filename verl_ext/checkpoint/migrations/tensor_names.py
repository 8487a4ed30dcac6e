"""Matching the tensor names that format 1 gave to a multimodal model.

That format loaded some such models as their language model alone, and gave the critic the whole of others. So a stored
name may lack the part `language_model.` that today's name has, or the other way round.
"""

from collections.abc import Iterable


class NameMatcher:
    """Finds, among some names, the one that stands for the same tensor or layer as a given name."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = dict.fromkeys(names)
        self._by_short_name = {_short_name(name): name for name in self._exact}

    def find(self, name: str) -> str | None:
        return name if name in self._exact else self._by_short_name.get(_short_name(name))


def _short_name(name: str) -> str:
    return name.replace("language_model.", "", 1)
