"""Keeps the lists, dicts, sets and arrays that both processes hold alike, as if they were the same objects.

A test must notice if two rows of a result are one list, or if a getter hands out the program's own state. So each such
container has a key, and every message brings the changes since the last. The two sides never run at the same time.
"""

from __future__ import annotations

import sys

from verl_ext.rewards.code.harness.values import empty_like, overwrite

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Mirror:
    """One side's copies. `encode_content` writes a container's items, and `decode` reads them."""

    def __init__(self, encode_content: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
        self._encode_content, self._decode = encode_content, decode
        self.containers: dict[int, Any] = {}
        self._keys: dict[int, int] = {}
        """Each container's key, by its `id`."""
        self._agreed: dict[int, Any] = {}
        """The encoded content that the other side has for each key."""
        self._unchecked: list[int] = []
        self._next_key = 0

    def key_of(self, container: Any) -> int:
        if id(container) not in self._keys:
            self._unchecked.append(self._next_key)
            self._add(self._next_key, container)
        return self._keys[id(container)]

    def changes(self) -> list[Any]:
        """Return the contents that are new or have changed, and the keys of the containers that nobody here uses."""
        contents, self._unchecked = [], list(self.containers)
        for key in self._unchecked:  # it grows during the loop, by the containers within these
            if (content := self._encode_content(self.containers[key])) != self._agreed.get(key):
                self._agreed[key] = content
                contents.append([key, content])
        unused = []
        for key in list(self.containers):  # outer ones come first, and let go of those within
            if sys.getrefcount(self.containers[key]) == 2:  # this table, and the argument
                unused.append(key)
                self.forget(key)
        return [contents, unused]

    def apply(self, contents: list[Any]) -> None:
        """Take over the other side's contents. All new containers are made first, since they may hold each other."""
        for key, content in contents:
            if key not in self.containers:
                self._add(key, empty_like(content))
        for key, content in contents:
            overwrite(self.containers[key], self._decode(content))
            self._agreed[key] = self._encode_content(self.containers[key])  # a set may have another order here

    def forget(self, key: int) -> None:
        del self._keys[id(self.containers.pop(key))], self._agreed[key]

    def _add(self, key: int, container: Any) -> None:
        self.containers[key], self._keys[id(container)] = container, key
        self._next_key = max(self._next_key, key + 1)
