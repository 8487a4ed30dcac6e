"""An episode on a learner rank."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_ext.core.columns import Columns
from verl_ext.core.stored_images import StoredImages
from verl_ext.core.summaries import Summary
from verl_ext.kernels.prefix_tree import TokenSequence
from verl_ext.kernels.transfers import to_device


class Sample(dict[str, Tensor]):
    """One episode as tensors by name, each with a row for each token that the policy sampled.

    Prompts and tool results have no rows, so no sum or discount can include them by mistake. A sample begins with the
    store's flat columns, such as `rollout_log_probs`. The learner adds `old_log_probs`, `entropy`, `ref_log_probs`,
    `values` and the teacher's scores as needed, and the algorithm adds `mask`, `rewards`, `advantages` and `returns`.
    """

    def __init__(
        self, summary: Summary, stored: Columns, micro_batch: int = 0, images: StoredImages | None = None
    ) -> None:
        self.summary = summary
        self.columns = {name: column for name, column in stored.items() if name not in ("tokens", "trained")}
        """The sampled tokens' columns as they came from the store, the ragged ones included."""
        super().__init__(
            {name: torch.from_numpy(column) for name, column in self.columns.items() if isinstance(column, np.ndarray)}
        )
        self.micro_batch = micro_batch
        """The micro-batch that the balancer assigned. The rank may split one further, but never joins two."""
        self.sequences = self._split_into_segments(stored["tokens"], stored["trained"], images)

    @property
    def length(self) -> int:
        return self.summary.response_length

    def computed_columns(self) -> Columns:
        """Return the tensors that were added since the sample was read, in the form that the store takes."""
        return {name: tensor.numpy() for name, tensor in self.items() if name not in self.columns}

    def move_to_host(self) -> None:
        """Fetch the columns that `fill` left on a GPU. This waits for the GPU, so call it after the last pass."""
        self.update({name: tensor.cpu() for name, tensor in self.items()})

    def _split_into_segments(
        self, all_tokens: Any, all_trained: Any, images: StoredImages | None
    ) -> list[TokenSequence]:
        """Return a sequence for each segment that has sampled tokens."""
        ends = np.cumsum(self.summary.segment_lengths)[:-1]
        sequences = []
        start = 0  # the segment's first row in the columns
        segments = zip_longest(np.split(all_tokens, ends), np.split(all_trained, ends), self.summary.segment_items)
        for tokens, trained, items in segments:
            if count := int(trained.sum()):
                columns = {name: column[start : start + count] for name, column in self.columns.items()}
                sequences.append(TokenSequence.of(tokens, trained, columns, items or (), images))
                start += count
        return sequences


def joined(samples: Iterable[Sample], column: str, device: torch.device | None = None) -> Tensor:
    """Concatenate one tensor of each sample, on `device` or else on the host."""
    parts, device = [sample[column] for sample in samples], device or torch.device("cpu")
    if all(part.is_cpu for part in parts):
        return to_device(torch.cat(parts), device)
    return torch.cat([to_device(part, device) for part in parts])


def fill(samples: list[Sample], column: str, values: Tensor | None) -> None:
    """Split a micro-batch's tensor among its samples. A sample that already has the column keeps its values.

    The parts stay on their device until `Sample.move_to_host`.
    """
    if values is not None:
        parts = values.detach().split([sample.length for sample in samples])
        for sample, part in zip(samples, parts, strict=True):
            sample.setdefault(column, part)


def keep_as_old(
    samples: list[Sample], log_probs: Tensor, entropy: Tensor | None, full_log_probs: Tensor | None = None
) -> None:
    """Store a pass's results as the old policy's, for the samples that have none yet."""
    fill(samples, "old_log_probs", log_probs)
    fill(samples, "entropy", entropy)
    fill(samples, "old_full_log_probs", full_log_probs)
