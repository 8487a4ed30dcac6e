"""Sequences as a tree, in which a prefix that they share stands once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from verl_ext.core.columns import Columns, Ragged
from verl_ext.core.model_input import ItemSpan, position_keys
from verl_ext.kernels.scoring import Window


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

    @classmethod
    def of(
        cls, tokens: np.ndarray, trained: np.ndarray, columns: Columns | None = None, items: tuple[ItemSpan, ...] = ()
    ) -> "TokenSequence":
        positions = np.flatnonzero(trained)
        return cls(tokens[: positions[-1]].astype(np.int64), positions - 1, tokens[positions], columns or {}, items)

    @property
    def keys(self) -> np.ndarray:
        """One number for each input, which is equal only where the model reads the same thing."""
        return position_keys(self.inputs, self.items)

    def with_more_targets(self, more: np.ndarray) -> "TokenSequence":
        """Put a row of `more` after each target, at the same position. In ragged columns, the new rows are empty."""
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
        """The policy may sample a row that only pads its head, and that a second model lacks."""
        if max(self.inputs.max(), self.targets.max()) < vocabulary:
            return self
        return self._replace(inputs=self.inputs.clip(max=vocabulary - 1), targets=self.targets.clip(max=vocabulary - 1))


class Branch(NamedTuple):
    """The nodes that one sequence adds to the tree."""

    start: int
    stop: int
    ancestors: np.ndarray


class Block(NamedTuple):
    """Neighbouring nodes, the nodes that any of them sees, and which sees which."""

    queries: slice
    keys: np.ndarray
    visible: np.ndarray


class PrefixTree:
    """Nodes in depth-first order: node `k` is `q` or an ancestor of it when `k <= q < subtree_end[k]`."""

    def __init__(self, sequences: Sequence[TokenSequence]) -> None:
        inputs = [sequence.inputs for sequence in sequences]
        tokens, positions, size = [], [], 0
        self.branches: list[Branch] = []
        subtree_end = np.empty(sum(map(len, inputs)), dtype=np.int64)
        predictors = {}
        path = np.empty(0, dtype=np.int64)
        for index, shared in depth_first(sequences):
            added = len(inputs[index]) - shared
            if added:
                self.branches.append(Branch(size, size + added, path[:shared]))
            path = np.concatenate([path[:shared], np.arange(size, size + added)])
            size += added
            subtree_end[path] = size
            tokens.append(inputs[index][shared:])
            positions.append(np.arange(shared, shared + added))
            predictors[index] = path[sequences[index].predictors]
        self.tokens, self.positions = np.concatenate(tokens), np.concatenate(positions)
        self.subtree_end = subtree_end[:size]
        self.predictors = np.concatenate([predictors[index] for index in range(len(sequences))])
        """For each trained token, in the sequences' order, the node whose output predicts it."""

    def pad(self, multiple: int) -> None:
        """Add a branch that no other sees, so that the number of nodes is a multiple."""
        size = len(self.tokens)
        if added := -size % multiple:
            self.branches.append(Branch(size, size + added, np.empty(0, dtype=np.int64)))
            self.tokens = np.pad(self.tokens, (0, added))
            self.positions = np.append(self.positions, np.arange(added))
            self.subtree_end = np.append(self.subtree_end, np.full(added, size + added))

    def narrowing(self, window: Window | None) -> Window | None:
        """The window, unless it hides nothing here."""
        return window if window and self.positions.max() >= window.size else None

    def block(self, start: int, stop: int, window: Window | None = None) -> Block:
        # In depth-first order, whatever a block sees before it is an ancestor of its first node.
        keys, nodes = np.flatnonzero(self.subtree_end[:stop] > start), np.arange(start, stop)[:, None]
        earliest = window.earliest(self.positions[nodes]) if window else np.zeros_like(nodes)
        keys = keys[self.positions[keys] >= earliest.min()]
        visible = (keys <= nodes) & (nodes < self.subtree_end[keys]) & (self.positions[keys] >= earliest)
        seen = visible.any(0)
        return Block(slice(start, stop), keys[seen], visible[:, seen])

    def blocks(self, size: int, window: Window | None) -> Iterator[Block]:
        for start in range(0, len(self.tokens), size):
            yield self.block(start, min(start + size, len(self.tokens)), window)


def depth_first(sequences: Sequence[TokenSequence]) -> list[tuple[int, int]]:
    """Order sequences so that prefixes are adjacent; pair each index with what it shares with the one before."""
    keys = [sequence.keys for sequence in sequences]
    order, previous = [], np.empty(0, dtype=np.int64)
    for index in sorted(range(len(keys)), key=lambda index: keys[index].astype(">u8").tobytes()):
        common = min(len(previous), len(keys[index]))
        differing = np.flatnonzero(previous[:common] != keys[index][:common])
        order.append((index, int(differing[0]) if len(differing) else common))
        previous = keys[index]
    return order
