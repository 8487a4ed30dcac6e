"""Cutting a batch into the ranks' parts, and those into micro-batches. An episode is never cut."""

from collections.abc import Sequence

import numpy as np

from verl_ext.kernels.base import Cut
from verl_ext.kernels.prefix_tree import TokenSequence, depth_first


def cutter(episodes: Sequence[Sequence[TokenSequence]], most_episodes: int | None, packed: bool) -> Cut:
    """Micro-batches fit the budget by their tree nodes, or by their padded tokens. A longer episode goes alone."""
    lengths = [[len(sequence.inputs) for sequence in episode] for episode in episodes]
    if packed:
        order = depth_first([episode[0].inputs for episode in episodes])
    else:
        order = [(index, 0) for index in sorted(range(len(episodes)), key=lambda index: max(lengths[index]))]

    def cut(budget: int) -> tuple[list[list[int]], int]:
        batches: list[list[int]] = []
        sizes, rows = list[int](), 0
        for index, shared in order:
            own = lengths[index]
            joined = sizes[-1] + sum(own) - shared if packed and sizes else max(own) * (rows + len(own))
            if not batches or joined > budget or len(batches[-1]) == most_episodes:
                batches.append([index])
                sizes.append(sum(own) if packed else max(own) * len(own))
                rows = len(own)
            else:
                batches[-1].append(index)
                sizes[-1], rows = joined, rows + len(own)
        return batches, sum(sizes)

    return cut


def rank_of_each(lengths: Sequence[int], ranks: int) -> list[int]:
    """Cut episodes into runs of about equal tokens. Neighbours stay together, and with them their prefix."""
    sizes = np.asarray(lengths, dtype=np.int64)
    midpoints = 2 * sizes.cumsum() - sizes
    return (midpoints * ranks // (2 * sizes.sum())).tolist()
