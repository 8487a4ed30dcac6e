"""The two ways to lay out a micro-batch as a model's input: as padded rows, or as a prefix tree.

Both give the model's `inputs`, the `targets` to score, and the flat positions (`predictors`) whose outputs predict
them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verl_ext.core.columns import Column
from verl_ext.kernels.attention import AttentionOptions
from verl_ext.kernels.base import Kernels
from verl_ext.kernels.prefix_tree import PrefixTree, TokenSequence
from verl_ext.learner.sequence_split import SequenceSplit


class PaddedLayout:
    """One row for each sequence, padded on the right. A causal model cannot see that padding, so no mask is needed."""

    def __init__(self, sequences: Sequence[TokenSequence], device: torch.device) -> None:
        width = max(len(sequence.inputs) for sequence in sequences)
        rows = np.stack([np.pad(sequence.inputs, (0, width - len(sequence.inputs))) for sequence in sequences])
        self.inputs: dict[str, Any] = {"input_ids": _tensor(rows, device)}
        self.predictors = np.concatenate([row * width + sequence.predictors for row, sequence in enumerate(sequences)])
        self.targets = _tensor(np.concatenate([sequence.targets for sequence in sequences]), device)

    def local_rows(self, column: Column) -> Column:
        return column

    def complete(self, values: Tensor) -> Tensor:
        return values


class TreeLayout:
    """One packed row, in which a shared prefix appears once.

    With sequence parallelism, this rank holds a slice of it.
    """

    def __init__(
        self, sequences: Sequence[TokenSequence], kernels: Kernels, device: torch.device, split: SequenceSplit | None
    ) -> None:
        tree = self._tree = PrefixTree(sequences)
        tree.pad(split.size if split else 1)
        self._attention, self._split, self._device = kernels.attention(tree, device), split, device
        local = self._local_nodes = split.local_slice(len(tree.tokens)) if split else slice(0, len(tree.tokens))
        self._nodes = _tensor(tree.tokens[None, local], device), _tensor(tree.positions[None, local], device)
        self._local_targets = np.flatnonzero((local.start <= tree.predictors) & (tree.predictors < local.stop))
        predictors, targets = (
            tree.predictors - local.start,
            np.concatenate([sequence.targets for sequence in sequences]),
        )
        # A slice that lies within a prompt has no targets. It gets a dummy, since all ranks must run the output layer.
        self.predictors = predictors[self._local_targets] if len(self._local_targets) else np.zeros(1, np.int64)
        self.targets = _tensor(targets[self._local_targets] if len(self._local_targets) else targets[:1], device)

    @property
    def inputs(self) -> dict[str, Any]:
        return {"input_ids": self._nodes[0], "position_ids": self._nodes[1], "attend": self._attend}

    def local_rows(self, column: Column) -> Column:
        """From a column with a row for each target of the micro-batch, select the rows of this rank's `targets`."""
        if not self._split:
            return column
        return column[self._local_targets] if len(self._local_targets) else column[:1]

    def complete(self, values: Tensor) -> Tensor:
        """Combine each rank's values for its own `targets` into values for all the targets of the micro-batch."""
        if not self._split:
            return values
        targets = _tensor(self._local_targets, self._device)
        return self._split.all_reduce(
            values.new_zeros(len(self._tree.predictors), *values.shape[1:]).index_copy(
                0, targets, values[: len(targets)]
            )
        )

    def through_mixer(self, mixer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Run a recurrent layer on each branch separately, from its root, so that no state leaks between sequences."""
        hidden, local, outputs = self._split.all_gather(hidden) if self._split else hidden, self._local_nodes, []
        branches = [branch for branch in self._tree.branches if branch.start < local.stop and local.start < branch.stop]
        paths = [
            np.append(branch.ancestors, np.arange(branch.start, min(branch.stop, local.stop))) for branch in branches
        ]
        gathered = hidden.index_select(1, _tensor(np.concatenate(paths), self._device))
        for branch, inputs in zip(branches, gathered.split(list(map(len, paths)), 1), strict=True):
            outputs.append(mixer(inputs)[:, len(branch.ancestors) + max(local.start - branch.start, 0) :])
        return torch.cat(outputs, 1)

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self._split:
            return self._split.attend(self._attention, query, key, value, options)
        return self._attention(query, key, value, options)


def _tensor(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.int64)).to(device)
