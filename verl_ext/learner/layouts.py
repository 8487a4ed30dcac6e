"""The two ways to lay out a micro-batch as a model's input: as padded rows, or as a prefix tree.

Both give the model's `inputs`, the `targets` to score, and the flat positions (`predictors`) whose outputs predict
them. Their `paths` hold the flat position of every input of each sequence, out of `size` positions, of which this rank
has the slice `local`. For a micro-batch with images, `inputs_with` takes the place of `inputs`.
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
from verl_ext.kernels.transfers import to_device
from verl_ext.kernels.tree_attention import TreeAttention
from verl_ext.learner.sequence_split import SequenceSplit
from verl_ext.learner.vision import BatchImages


class PaddedLayout:
    """One row for each sequence, padded on the right. A causal model cannot see that padding, so no mask is needed."""

    def __init__(self, sequences: Sequence[TokenSequence], device: torch.device) -> None:
        width = max(len(sequence.inputs) for sequence in sequences)
        rows = np.stack([np.pad(sequence.inputs, (0, width - len(sequence.inputs))) for sequence in sequences])
        self.inputs: dict[str, Any] = {"input_ids": _tensor(rows, device)}
        self.paths = [row * width + np.arange(len(sequence.inputs)) for row, sequence in enumerate(sequences)]
        self.size, self.local = rows.size, slice(0, rows.size)
        self.predictors = np.concatenate([row * width + sequence.predictors for row, sequence in enumerate(sequences)])
        self.targets = np.concatenate([sequence.targets for sequence in sequences])

    def inputs_with(self, images: BatchImages, decoder: Any) -> dict[str, Any]:
        tokens, placement = self.inputs["input_ids"], images.laid_out(self.paths, self.size)
        inputs = images.reader.decoder_inputs(decoder, tokens, placement, images.features)
        if images.reader.has_two_way_layers:
            within_rows = placement.last_seen.reshape(tokens.shape) % tokens.shape[1]
            return inputs | {"attention_mask": images.reader.dense_masks(within_rows, inputs["inputs_embeds"])}
        # Without a mask, transformers would take the padding's positions for the starts of further sequences.
        return inputs | {"attention_mask": torch.ones_like(tokens)}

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
        self._split, self._device, self._kernels = split, device, kernels
        tree = self._tree = PrefixTree(sequences)
        tree.pad(split.size if split else 1)
        self._attention = kernels.attention(tree, device)
        self.paths, self.size = tree.paths, len(tree.tokens)
        local = self.local = split.local_slice(len(tree.tokens)) if split else slice(0, len(tree.tokens))
        self._input_ids = _tensor(tree.tokens[None, local], device)
        self._position_ids = _tensor(tree.positions[None, local], device)
        self._local_targets = np.flatnonzero((local.start <= tree.predictors) & (tree.predictors < local.stop))
        """The indices of the targets that this rank's nodes predict."""
        targets = np.concatenate([sequence.targets for sequence in sequences])
        if len(self._local_targets):
            self.predictors = tree.predictors[self._local_targets] - local.start
            self.targets = targets[self._local_targets]
        else:  # the slice lies within a prompt, and gets a dummy target since all ranks must run the output layer
            self.predictors = np.zeros(1, np.int64)
            self.targets = targets[:1]

    @property
    def inputs(self) -> dict[str, Any]:
        return {"input_ids": self._input_ids, "position_ids": self._position_ids, "attend": self._attend}

    def inputs_with(self, images: BatchImages, decoder: Any) -> dict[str, Any]:
        reader, placement = images.reader, images.laid_out(self.paths, self.size)
        inputs = reader.decoder_inputs(decoder, self._input_ids, placement.select(self.local), images.features)
        if not reader.has_two_way_layers:
            return inputs | {"attend": self._attend}
        two_way = self._kernels.attention(self._tree.looking_ahead(placement.last_seen), self._device)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            attention = two_way if reader.is_two_way(options.window) else self._attention
            return self._through(attention, query, key, value, options)

        return inputs | {"attend": attend}

    def local_rows(self, column: Column) -> Column:
        """From a column with a row for each target of the micro-batch, select the rows of this rank's `targets`."""
        if not self._split:
            return column
        return column[self._local_targets] if len(self._local_targets) else column[:1]

    def complete(self, values: Tensor) -> Tensor:
        """Combine each rank's values for its own `targets` into values for all the targets of the micro-batch."""
        if not self._split:
            return values
        indices = _tensor(self._local_targets, self._device)
        without_dummy = values[: len(indices)]
        all_targets_shape = len(self._tree.predictors), *values.shape[1:]
        return self._split.all_reduce(values.new_zeros(all_targets_shape).index_copy(0, indices, without_dummy))

    def through_mixer(self, mixer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Run a recurrent layer on each branch separately, from its root, so that no state leaks between sequences.

        `hidden` and the result are [1, this rank's nodes, width].
        """
        if self._split:
            hidden = self._split.all_gather(hidden)
        local = self.local
        branches = [branch for branch in self._tree.branches if branch.start < local.stop and local.start < branch.stop]
        paths = [
            np.append(branch.ancestors, np.arange(branch.start, min(branch.stop, local.stop))) for branch in branches
        ]
        gathered = hidden.index_select(1, _tensor(np.concatenate(paths), self._device))
        outputs = []
        for branch, inputs in zip(branches, gathered.split(list(map(len, paths)), 1), strict=True):
            on_earlier_ranks = max(local.start - branch.start, 0)
            outputs.append(mixer(inputs)[:, len(branch.ancestors) + on_earlier_ranks :])
        return torch.cat(outputs, 1)

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return self._through(self._attention, query, key, value, options)

    def _through(
        self, attention: TreeAttention, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        if self._split:
            return self._split.attend(attention, query, key, value, options)
        return attention(query, key, value, options)


Layout = TreeLayout | PaddedLayout


def _tensor(values: np.ndarray, device: torch.device) -> Tensor:
    return to_device(values.astype(np.int64), device)
