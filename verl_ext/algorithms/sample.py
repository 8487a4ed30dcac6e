"""An episode on a learner rank."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from verl_ext.core.episode import Columns
from verl_ext.core.summaries import Summary
from verl_ext.kernels.prefix_tree import TokenSequence


class Sample(dict[str, Tensor]):
    """Its columns have one number for each token that the policy sampled, so no sum or discount can meet another.

    It begins with `rollout_log_probs`. The learner adds old_log_probs, entropy, ref_log_probs, values and the
    teacher's columns where they are needed, and the algorithm adds mask, rewards, advantages and returns.
    """

    def __init__(self, summary: Summary, columns: Columns, pack: int = 0) -> None:
        super().__init__({name: torch.from_numpy(columns[name]) for name in columns.keys() - {"tokens", "trained"}})
        self.pack = pack
        """Samples of different packs never share a micro-batch."""
        self.summary, ends = summary, np.cumsum(summary.segment_lengths)[:-1]
        segments = zip(np.split(columns["tokens"], ends), np.split(columns["trained"], ends), strict=True)
        self.sequences = [TokenSequence.of(tokens, trained) for tokens, trained in segments if trained.any()]

    @property
    def length(self) -> int:
        return self.summary.response_length


def joined(samples: Iterable[Sample], column: str, device: torch.device | None = None) -> Tensor:
    return torch.cat([sample[column] for sample in samples]).to(device)


def fill(samples: list[Sample], column: str, values: Tensor) -> None:
    """Deal a flat tensor out to the samples that lack the column."""
    for sample, part in zip(samples, values.detach().cpu().split([sample.length for sample in samples]), strict=True):
        sample.setdefault(column, part)


def keep_as_old(samples: list[Sample], log_probs: Tensor, entropy: Tensor, squared_mass: Tensor | None = None) -> None:
    fill(samples, "old_log_probs", log_probs)
    fill(samples, "entropy", entropy)
    if squared_mass is not None:
        fill(samples, "squared_mass", squared_mass)
