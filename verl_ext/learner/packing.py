"""Packing sequences into a prefix tree, and cutting a batch into rank shares and micro-batches."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

_MOST_REPEATED = 1.15  # about what running two micro-batches side by side gains


class Row(NamedTuple):
    prompt: np.ndarray
    response: np.ndarray

    @property
    def inputs(self) -> np.ndarray:
        """The last token predicts nothing, so it is not fed in."""
        return np.concatenate([self.prompt, self.response[:-1]]).astype(np.int64)


class Branch(NamedTuple):
    """The nodes that one sequence adds to the tree."""

    start: int
    stop: int
    ancestors: np.ndarray


class PrefixTree:
    """Nodes in depth-first order: node `k` is `q` or an ancestor of it when `k <= q < subtree_end[k]`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        inputs = [row.inputs for row in rows]
        tokens, positions, size = [], [], 0
        self.branches: list[Branch] = []
        subtree_end = np.empty(sum(map(len, inputs)), dtype=np.int64)
        predictors = {}
        path = np.empty(0, dtype=np.int64)
        for index, shared in _depth_first(inputs):
            added = len(inputs[index]) - shared
            if added:
                self.branches.append(Branch(size, size + added, path[:shared]))
            path = np.concatenate([path[:shared], np.arange(size, size + added)])
            size += added
            subtree_end[path] = size
            tokens.append(inputs[index][shared:])
            positions.append(np.arange(shared, shared + added))
            predictors[index] = path[len(rows[index].prompt) - 1 :]
        self.tokens, self.positions = np.concatenate(tokens), np.concatenate(positions)
        self.subtree_end = subtree_end[:size]
        self.predictors = np.concatenate([predictors[index] for index in range(len(rows))])
        """For each response token, in the rows' order, the node whose output predicts it."""


def _depth_first(inputs: list[np.ndarray]) -> list[tuple[int, int]]:
    """Order sequences so that prefixes are adjacent; pair each index with what it shares with the one before."""
    order, previous = [], np.empty(0, dtype=np.int64)
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].astype(">u4").tobytes()):
        common = min(len(previous), len(inputs[index]))
        differing = np.flatnonzero(previous[:common] != inputs[index][:common])
        order.append((index, int(differing[0]) if len(differing) else common))
        previous = inputs[index]
    return order


def micro_batches(rows: Sequence[Row], budget: int, most_rows: int | None, packed: bool) -> list[list[int]]:
    """Cut rows into lists of indices whose tree nodes (or padded tokens) fit the budget. A longer row goes alone."""
    inputs = [row.inputs for row in rows]
    by_length = [(index, 0) for index in sorted(range(len(rows)), key=lambda index: len(inputs[index]))]
    return _cut(inputs, _depth_first(inputs) if packed else by_length, budget, most_rows, packed)[0]


def paired_micro_batches(rows: Sequence[Row], budget: int, most_rows: int | None) -> list[list[int]]:
    """Packed micro-batches of about equal size, and an even number of them unless that repeats a long prefix."""
    inputs = [row.inputs for row in rows]
    cut = partial(_cut, inputs, _depth_first(inputs), most_rows=most_rows, packed=True)
    fullest, nodes = cut(budget)
    for count in (len(fullest) + len(fullest) % 2, len(fullest)):
        least = bisect_left(range(budget), True, key=lambda size: len(cut(size)[0]) <= count)
        batches, total = cut(least)
        if total <= _MOST_REPEATED * nodes:
            return batches
    return fullest


def _cut(
    inputs: list[np.ndarray], order: list[tuple[int, int]], budget: int, most_rows: int | None, packed: bool
) -> tuple[list[list[int]], int]:
    """Return the micro-batches, and the sum of their sizes."""
    batches: list[list[int]] = []
    sizes: list[int] = []
    for index, shared in order:
        length, members = len(inputs[index]), len(batches[-1]) if batches else 0
        size = sizes[-1] + length - shared if packed and sizes else length * (members + 1)
        if not batches or size > budget or members == most_rows:
            batches.append([index])
            sizes.append(length)
        else:
            batches[-1].append(index)
            sizes[-1] = size
    return batches, sum(sizes)


def rank_of_each(lengths: Sequence[int], ranks: int) -> list[int]:
    """Cut sequences into runs of about equal tokens. Neighbours stay together, and with them their prefix."""
    sizes = np.asarray(lengths, dtype=np.int64)
    midpoints = 2 * sizes.cumsum() - sizes
    return (midpoints * ranks // (2 * sizes.sum())).tolist()
