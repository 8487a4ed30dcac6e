"""A trie of tokens in which each node owns one slot of the KV cache, so a shared prefix is stored once."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable


class Node:
    """One cached position.

    `users` counts the running sequences whose path includes it. `computed` says that its slot holds its keys and
    values, and `reusable` that it is worth keeping once it has no users.
    """

    __slots__ = ("children", "computed", "key", "parent", "reusable", "slot", "users")

    def __init__(self, parent: Node | None, key: Hashable, slot: int) -> None:
        self.parent, self.key, self.slot = parent, key, slot
        self.children: dict[Hashable, Node] = {}
        self.users = 0
        self.computed = self.reusable = False


class PrefixCache:
    """Hands out the KV cache's slots, and shares them between sequences with the same prefix.

    A node that no sequence uses is freed at once, unless it is `reusable`: then it stays until its slot is needed.
    """

    def __init__(self, capacity: int, share: bool = True) -> None:
        self.capacity, self._share = capacity, share
        self.reset()

    def reset(self) -> None:
        self._root = Node(parent=None, key=None, slot=-1)
        self._high_water = 0
        """The first slot that was never used. Lower ones are reused first, so unneeded memory is never paged in."""
        self._free: list[int] = []
        self._idle: OrderedDict[Node, None] = OrderedDict()
        """The nodes that are kept without users, in the order of eviction."""

    @property
    def available(self) -> int:
        """The number of slots that are free or can be evicted."""
        return self.capacity - self._high_water + len(self._free) + len(self._idle)

    def extend(self, path: list[Node], content: int, kind: Hashable, reusable: bool) -> None:
        """Add a position to `path`. It shares an existing node of the same content and kind. A slot must be available.

        `content` is the position's key in its `ModelInput`, so placeholders of different images share nothing.
        """
        parent = path[-1] if path else self._root
        key = (content, kind) if self._share else object()  # a new object equals no other key
        node = parent.children.get(key)
        if node is None:
            node = parent.children[key] = Node(parent, key, self._take_slot())
        elif node.users == 0:
            del self._idle[node]
        if reusable and self._share:
            node.reusable = True
        node.users += 1
        path.append(node)

    def release(self, path: list[Node], keep: int = 0) -> None:
        """Shorten a path to its first `keep` nodes, giving up the others."""
        while len(path) > keep:  # leaves first, so eviction never takes a parent before its child
            node = path.pop()
            node.users -= 1
            if node.users == 0 and (node.reusable or node.children):
                self._idle[node] = None
            elif node.users == 0:
                self._remove(node)

    def _take_slot(self) -> int:
        if not self._free and self._high_water < self.capacity:
            self._high_water += 1
            return self._high_water - 1
        if not self._free:
            oldest, _ = self._idle.popitem(last=False)
            self._remove(oldest)
        return self._free.pop()

    def _remove(self, node: Node) -> None:
        assert node.parent is not None
        del node.parent.children[node.key]
        self._free.append(node.slot)
