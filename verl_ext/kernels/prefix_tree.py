"""Sequences as a tree, in which a prefix that they share stands once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class TokenSequence(NamedTuple):
    """A segment as a model takes it: up to its last trained token, which predicts nothing and is not fed in."""

    inputs: np.ndarray
    predictors: np.ndarray
    """For each trained token, the position whose output predicts it."""
    targets: np.ndarray

    @classmethod
    def of(cls, tokens: np.ndarray, trained: np.ndarray) -> "TokenSequence":
        positions = np.flatnonzero(trained)
        return cls(tokens[: positions[-1]].astype(np.int64), positions - 1, tokens[positions])


class Branch(NamedTuple):
    """The nodes that one sequence adds to the tree."""

    start: int
    stop: int
    ancestors: np.ndarray


class PrefixTree:
    """Nodes in depth-first order: node `k` is `q` or an ancestor of it when `k <= q < subtree_end[k]`."""

    def __init__(self, sequences: Sequence[TokenSequence]) -> None:
        inputs = [sequence.inputs for sequence in sequences]
        tokens, positions, size = [], [], 0
        self.branches: list[Branch] = []
        subtree_end = np.empty(sum(map(len, inputs)), dtype=np.int64)
        predictors = {}
        path = np.empty(0, dtype=np.int64)
        for index, shared in depth_first(inputs):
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


def depth_first(inputs: list[np.ndarray]) -> list[tuple[int, int]]:
    """Order sequences so that prefixes are adjacent; pair each index with what it shares with the one before."""
    order, previous = [], np.empty(0, dtype=np.int64)
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].astype(">u4").tobytes()):
        common = min(len(previous), len(inputs[index]))
        differing = np.flatnonzero(previous[:common] != inputs[index][:common])
        order.append((index, int(differing[0]) if len(differing) else common))
        previous = inputs[index]
    return order
