"""Cutting a rank's episodes into micro-batches. An episode is never cut."""

from collections.abc import Sequence

import numpy as np

from verl_ext.core.shape import ModelShape
from verl_ext.kernels.base import Cut
from verl_ext.kernels.prefix_tree import TokenSequence, depth_first


def cutter(
    episodes: Sequence[Sequence[TokenSequence]], most_episodes: int | None, packed: bool, recurrent: bool = False
) -> Cut:
    """Micro-batches fit the budget by their tree nodes, or by their padded tokens. A longer episode goes alone.

    Recurrent layers compute a shared prefix for each sequence again, so there it counts each time.
    """
    lengths = [[len(sequence.inputs) for sequence in episode] for episode in episodes]
    if packed:
        order = [(i, 0 if recurrent else shared) for i, shared in depth_first([episode[0] for episode in episodes])]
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


def tokens_and_flops(sequences: Sequence[TokenSequence], packed: bool, shape: ModelShape) -> tuple[int, float]:
    """Of a forward pass over a micro-batch."""
    lengths = np.array([len(sequence.inputs) for sequence in sequences])
    if not packed:
        lengths = np.full_like(lengths, lengths.max())
    shared = np.array([own for _, own in depth_first(sequences)] if packed else [0])
    return int(lengths.sum() - shared.sum()), float(shape.flops(lengths).sum() - shape.flops(shared).sum())
