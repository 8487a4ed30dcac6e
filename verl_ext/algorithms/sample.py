"""One answer on a learner rank, gathering its per-token columns as the step goes on."""

from collections.abc import Iterable

import torch
from torch import Tensor

from verl_ext.core.records import Tag
from verl_ext.learner.packing import Row


class Sample(dict[str, Tensor]):
    """From the queue: prompt, response, rollout_log_probs.

    Added where needed: old_log_probs, entropy, ref_log_probs, values, rewards, advantages, returns, mask.
    """

    def __init__(self, tag: Tag, columns: dict[str, Tensor]) -> None:
        super().__init__(columns)
        self.tag = tag
        self.row = Row(self["prompt"].numpy(), self["response"].numpy())


def joined(samples: Iterable[Sample], column: str, device: torch.device | None = None) -> Tensor:
    return torch.cat([sample[column] for sample in samples]).to(device)


def fill(samples: list[Sample], column: str, values: Tensor) -> None:
    """Deal a flat tensor out to the samples that lack the column."""
    parts = values.detach().cpu().split([len(sample["response"]) for sample in samples])
    for sample, part in zip(samples, parts, strict=True):
        sample.setdefault(column, part)
