"""Cutting a rank's episodes into micro-batches. An episode is never cut."""

from collections.abc import Sequence

import numpy as np

from verl_ext.core.shape import ModelShape
from verl_ext.kernels.base import Cut
from verl_ext.kernels.prefix_tree import TokenSequence, depth_first


def micro_batch_splitter(
    episodes: Sequence[Sequence[TokenSequence]], max_episodes: int | None, packed: bool, recurrent: bool = False
) -> Cut:
    """Return a function that cuts these episodes into micro-batches for a given token budget.

    The budget counts tree nodes if `packed`, and otherwise padded tokens. A longer episode gets a micro-batch to
    itself. In a `recurrent` model, a shared prefix is computed again for each sequence, and so counts each time.
    """
    lengths = [[len(sequence.inputs) for sequence in episode] for episode in episodes]
    # `order` holds each episode's index, and the number of tokens that it shares with the episode before.
    if packed:
        first_segments = [episode[0] for episode in episodes]
        order = [(index, 0 if recurrent else shared) for index, shared in depth_first(first_segments)]
    else:
        order = [(index, 0) for index in sorted(range(len(episodes)), key=lambda index: max(lengths[index]))]

    def cut(budget: int) -> tuple[list[list[int]], int]:
        batches: list[list[int]] = []
        sizes: list[int] = []  # each micro-batch's tokens
        rows = 0  # the sequences in the last micro-batch
        for index, shared in order:
            segments = lengths[index]
            if packed:
                size_alone = sum(segments)
                size_if_added = (sizes[-1] if sizes else 0) + size_alone - shared
            else:  # the episodes come shortest first, so this one sets the padded width
                size_alone = max(segments) * len(segments)
                size_if_added = max(segments) * (rows + len(segments))
            if not batches or size_if_added > budget or len(batches[-1]) == max_episodes:
                batches.append([index])
                sizes.append(size_alone)
                rows = len(segments)
            else:
                batches[-1].append(index)
                sizes[-1] = size_if_added
                rows += len(segments)
        return batches, sum(sizes)

    return cut


def tokens_and_flops(sequences: Sequence[TokenSequence], packed: bool, shape: ModelShape) -> tuple[int, float]:
    """Return the tokens and the FLOPs of a forward pass over a micro-batch."""
    lengths = np.array([len(sequence.inputs) for sequence in sequences])
    if not packed:
        lengths = np.full_like(lengths, lengths.max())
    shared = np.array([length for _, length in depth_first(sequences)] if packed else [0])
    return int(lengths.sum() - shared.sum()), float(shape.flops(lengths).sum() - shape.flops(shared).sum())
