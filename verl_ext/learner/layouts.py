"""How a micro-batch lies in a model's input: as a prefix tree, or as padded rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verl_ext.core.columns import Column
from verl_ext.kernels.base import Kernels
from verl_ext.kernels.prefix_tree import PrefixTree, TokenSequence
from verl_ext.kernels.scoring import Scoring
from verl_ext.learner.sequence_split import SequenceSplit


class PaddedLayout:
    """A causal model cannot see padding on the right, so it needs no mask."""

    def __init__(self, sequences: Sequence[TokenSequence], device: torch.device) -> None:
        width = max(len(sequence.inputs) for sequence in sequences)
        rows = np.stack([np.pad(sequence.inputs, (0, width - len(sequence.inputs))) for sequence in sequences])
        self.inputs: dict[str, Any] = {"input_ids": _tensor(rows, device)}
        self.predictors = np.concatenate([row * width + own.predictors for row, own in enumerate(sequences)])
        self.targets = _tensor(np.concatenate([sequence.targets for sequence in sequences]), device)

    def local_rows(self, column: Column) -> Column:
        return column

    def complete(self, values: Tensor) -> Tensor:
        return values


class TreeLayout:
    """A shared prefix stands once, and nothing is padded. With a `split`, this rank holds a slice of the nodes."""

    def __init__(
        self, sequences: Sequence[TokenSequence], kernels: Kernels, device: torch.device, split: SequenceSplit | None
    ) -> None:
        tree = self._tree = PrefixTree(sequences)
        tree.pad(split.size if split else 1)
        self._attention, self._split, self._device = kernels.attention(tree, device), split, device
        own = self._own = split.own(len(tree.tokens)) if split else slice(0, len(tree.tokens))
        self._nodes = _tensor(tree.tokens[None, own], device), _tensor(tree.positions[None, own], device)
        self._places = np.flatnonzero((own.start <= tree.predictors) & (tree.predictors < own.stop))
        predictors, targets = tree.predictors - own.start, np.concatenate([each.targets for each in sequences])
        # A slice within a prompt predicts nothing, but its rank must pass through the head with the others.
        self.predictors = predictors[self._places] if len(self._places) else np.zeros(1, np.int64)
        self.targets = _tensor(targets[self._places] if len(self._places) else targets[:1], device)

    @property
    def inputs(self) -> dict[str, Any]:
        return {"input_ids": self._nodes[0], "position_ids": self._nodes[1], "attend": self._attend}

    def local_rows(self, column: Column) -> Column:
        """From a column with a row for each target of the micro-batch, select the rows of this rank's `targets`."""
        if not self._split:
            return column
        return column[self._places] if len(self._places) else column[:1]

    def complete(self, values: Tensor) -> Tensor:
        """From a number for each of `predictors` to one for each trained token of the micro-batch."""
        if not self._split:
            return values
        places = _tensor(self._places, self._device)
        return self._split.add_up(
            values.new_zeros(len(self._tree.predictors), *values.shape[1:]).index_copy(0, places, values[: len(places)])
        )

    def through_mixer(self, mixer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """A recurrent layer gets each branch alone, from its root, so that no state crosses to another sequence."""
        hidden, own, outputs = self._split.whole(hidden) if self._split else hidden, self._own, []
        branches = [each for each in self._tree.branches if each.start < own.stop and own.start < each.stop]
        paths = [np.append(each.ancestors, np.arange(each.start, min(each.stop, own.stop))) for each in branches]
        gathered = hidden.index_select(1, _tensor(np.concatenate(paths), self._device))
        for branch, inputs in zip(branches, gathered.split(list(map(len, paths)), 1), strict=True):
            outputs.append(mixer(inputs)[:, len(branch.ancestors) + max(own.start - branch.start, 0) :])
        return torch.cat(outputs, 1)

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if self._split:
            return self._split.attend(self._attention, query, key, value, scoring)
        return self._attention(query, key, value, scoring)


def _tensor(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.int64)).to(device)
