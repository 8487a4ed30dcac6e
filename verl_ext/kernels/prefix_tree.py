"""Packing sequences as a tree, in which a prefix that they share is computed only once."""

import copy
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from verl_ext.core.columns import ROUTED_EXPERTS, Columns, Ragged
from verl_ext.core.model_input import ItemSpan, position_keys
from verl_ext.core.stored_images import StoredImages
from verl_ext.kernels.attention import Window


class TokenSequence(NamedTuple):
    """A segment as the learner's model takes it. The last sampled token predicts nothing, so it is not an input."""

    inputs: np.ndarray
    predictors: np.ndarray
    """For each target, the position whose output predicts it."""
    targets: np.ndarray
    """The tokens whose log-probs are wanted. These are normally the sampled ones."""
    columns: Columns
    """What the engine recorded, with one row for each target."""
    items: tuple[ItemSpan, ...]
    """The spans of inputs that stand for an image."""
    images: StoredImages
    """Those images, and perhaps others."""

    @classmethod
    def of(
        cls,
        tokens: np.ndarray,
        trained: np.ndarray,
        columns: Columns | None = None,
        items: tuple[ItemSpan, ...] = (),
        images: StoredImages | None = None,
    ) -> "TokenSequence":
        """Build one from a segment's tokens and its mask of the sampled ones."""
        positions = np.flatnonzero(trained)
        inputs = tokens[: positions[-1]].astype(np.int64)
        read = tuple(item for item in items if item.start < len(inputs))
        return cls(inputs, positions - 1, tokens[positions], columns or {}, read, images or {})

    @property
    def keys(self) -> np.ndarray:
        """One number for each input, which is equal only where the model reads the same thing in the same way."""
        keys = position_keys(self.inputs, self.items)
        if (routing := self.routed_experts) is None:
            return keys
        # A node can replay only one routing, so siblings share their prompt only as far as they agree on it.
        checksums = np.fromiter(map(zlib.crc32, np.ascontiguousarray(routing)), np.int64, len(routing))
        for start, stop, _ in self.items:  # an image is shared whole or not at all, since its tokens may look ahead
            checksums[start] = zlib.crc32(checksums[start:stop].tobytes())
        return keys ^ (checksums << 30)

    @property
    def routed_experts(self) -> np.ndarray | None:
        """The experts to replay, as [inputs, expert layers, top_k], or None to let the routers choose."""
        column = self.columns.get(ROUTED_EXPERTS)
        return column.values if isinstance(column, Ragged) else None

    def with_more_targets(self, more: np.ndarray) -> "TokenSequence":
        """Insert `more[i]` after target `i`, as further targets of the same position. `more` is [targets, count].

        For the new targets, a ragged column gets empty rows, and any other column repeats the row of target `i`.
        """
        count = more.shape[1]
        columns: Columns = {
            name: Ragged(column.values, np.pad(column.lengths[:, None], ((0, 0), (0, count))).ravel())
            if isinstance(column, Ragged)
            else column.repeat(count + 1, 0)
            for name, column in self.columns.items()
        }
        targets = np.column_stack([self.targets, more]).ravel()
        return self._replace(predictors=self.predictors.repeat(count + 1), targets=targets, columns=columns)

    def within(self, vocabulary: int) -> "TokenSequence":
        """Clip the ids to a smaller vocabulary.

        Output layers are often padded beyond the tokenizer's size, so the policy may sample an id that a teacher or a
        reference lacks.
        """
        if max(self.inputs.max(), self.targets.max()) < vocabulary:
            return self
        return self._replace(inputs=self.inputs.clip(max=vocabulary - 1), targets=self.targets.clip(max=vocabulary - 1))


class Branch(NamedTuple):
    """The run of nodes that one sequence adds to the tree, and the nodes of the prefix that it continues."""

    start: int
    stop: int
    ancestors: np.ndarray


class Block(NamedTuple):
    """A run of query nodes, the key nodes that any of them sees, and a boolean mask as [queries, keys]."""

    queries: slice
    keys: np.ndarray
    visible: np.ndarray


class PrefixTree:
    """A micro-batch's sequences merged into a tree, with one node for each distinct prefix.

    The nodes are in depth-first order, so node `k` is `q` or an ancestor of it when `k <= q < subtree_end[k]`.
    For example, the inputs `a b c` and `a b d` give:

        tokens       a  b  c  d
        positions    0  1  2  2
        subtree_end  4  4  3  4
    """

    def __init__(self, sequences: Sequence[TokenSequence]) -> None:
        inputs = [sequence.inputs for sequence in sequences]
        tokens, positions = [], []
        size = 0
        self.branches: list[Branch] = []
        subtree_end = np.empty(sum(map(len, inputs)), dtype=np.int64)
        paths = {}
        path = np.empty(0, dtype=np.int64)  # the nodes of the latest sequence, from the root
        for index, shared in depth_first(sequences):
            added = len(inputs[index]) - shared
            if added:
                self.branches.append(Branch(size, size + added, path[:shared]))
            path = np.concatenate([path[:shared], np.arange(size, size + added)])
            size += added
            subtree_end[path] = size
            tokens.append(inputs[index][shared:])
            positions.append(np.arange(shared, shared + added))
            paths[index] = path
        self.tokens, self.positions = np.concatenate(tokens), np.concatenate(positions)
        self.subtree_end = subtree_end[:size]
        self.paths = [paths[index] for index in range(len(sequences))]
        """For each sequence, the node of each of its inputs."""
        self.predictors = np.concatenate(
            [paths[index][sequence.predictors] for index, sequence in enumerate(sequences)]
        )
        """For each target, in the sequences' order, the node whose output predicts it."""
        self.last_seen: np.ndarray | None = None
        """The last node that each node sees, if that is not always the node itself."""

    def looking_ahead(self, last_seen: np.ndarray) -> "PrefixTree":
        """Return the same tree, in which each node also sees those after it up to `last_seen`, on its own branch."""
        tree = copy.copy(self)
        tree.last_seen = last_seen
        return tree

    def pad(self, multiple: int) -> None:
        """Add an unconnected branch, so that the number of nodes is a multiple of `multiple`."""
        size = len(self.tokens)
        if added := -size % multiple:
            self.branches.append(Branch(size, size + added, np.empty(0, dtype=np.int64)))
            self.tokens = np.pad(self.tokens, (0, added))
            self.positions = np.append(self.positions, np.arange(added))
            self.subtree_end = np.append(self.subtree_end, np.full(added, size + added))

    def effective_window(self, window: Window | None) -> Window | None:
        """Return the window, or None if no sequence is long enough for it to hide anything."""
        return window if window and self.positions.max() >= window.size else None

    def block(self, start: int, stop: int, window: Window | None = None) -> Block:
        """Return what the nodes from `start` to `stop` attend to."""
        # In depth-first order, any earlier node that the block sees is an ancestor of the block's first node.
        nodes = np.arange(start, stop)[:, None]
        last = nodes if self.last_seen is None else self.last_seen[nodes]
        keys = np.flatnonzero(self.subtree_end[: last.max() + 1] > start)
        earliest = window.earliest(self.positions[nodes]) if window else np.zeros_like(nodes)
        keys = keys[self.positions[keys] >= earliest.min()]
        visible = (keys <= last) & (nodes < self.subtree_end[keys]) & (self.positions[keys] >= earliest)
        seen = visible.any(0)
        return Block(slice(start, stop), keys[seen], visible[:, seen])

    def blocks(self, size: int, window: Window | None) -> Iterator[Block]:
        for start in range(0, len(self.tokens), size):
            yield self.block(start, min(start + size, len(self.tokens)), window)


def depth_first(sequences: Sequence[TokenSequence]) -> list[tuple[int, int]]:
    """Sort the sequences so that shared prefixes are adjacent.

    Return, in that order, each sequence's index and the length of the prefix that it shares with the one before.
    """
    keys = [sequence.keys for sequence in sequences]
    order, previous = [], np.empty(0, dtype=np.int64)
    # As big-endian bytes, arrays compare element by element.
    for index in sorted(range(len(keys)), key=lambda index: keys[index].astype(">u8").tobytes()):
        common = min(len(previous), len(keys[index]))
        differing = np.flatnonzero(previous[:common] != keys[index][:common])
        order.append((index, int(differing[0]) if len(differing) else common))
        previous = keys[index]
    return order
