"""A transformers model as the learner calls it: sequences in, one number a trained token out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from verl_ext.kernels import kernels_for, tree_attention
from verl_ext.kernels.log_probs import Head, LogitTransform
from verl_ext.kernels.prefix_tree import PrefixTree, TokenSequence
from verl_ext.models.architecture import agree, attention_implementation, logit_transform, prefix_sharing_obstacle
from verl_ext.models.layers import decoder_of

_PROBE = [
    TokenSequence.of(np.array(tokens), np.arange(len(tokens)) >= len(tokens) - 3)
    for tokens in ([5, 6, 7, 8, 9, 4], [5, 6, 4, 7, 9])
]


class Network(nn.Module):
    """Gives log-probs and entropies or, with a `value_head`, values. It starts on the plain path."""

    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, value_head: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.model, self.value_head = model, value_head
        self.device, self.compute_dtype, self.kernels = device, dtype, kernels_for(device.type)
        self.packed = self.chunked = False
        self.notes: list[str] = []

    @property
    def outputs_a_token(self) -> int:
        return 1 if self.value_head else len(self.model.get_output_embeddings().weight)

    def forward(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> tuple[Tensor, ...]:
        targets = self._tensor(np.concatenate([sequence.targets for sequence in sequences]))
        inputs, positions = self._packed_inputs(sequences) if self.packed else self._padded_inputs(sequences)
        if self.value_head is None and not self.chunked:
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1).index_select(0, positions)
            log_probs = (LogitTransform()(logits) / temperature).log_softmax(-1)
            return log_probs.gather(1, targets[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)
        hidden = decoder_of(self.model)(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
        if self.value_head is not None:
            return (self.value_head(hidden.index_select(0, positions))[:, 0].float(),)
        head = Head(self.model.get_output_embeddings(), logit_transform(self.model), temperature, self.kernels)
        return head(hidden, positions, targets)

    def choose_path(self, pack: bool, max_length: int) -> None:
        """Turn on each fast path that matches the plain one on a probe, and note those that do not."""
        with torch.no_grad(), self.kernels.loading():
            expected, self.chunked = self(_PROBE)[0], True
            if self._mismatch(expected):
                self.chunked = False
                self.notes.append(
                    "The learner computes this model's full logits, since it transforms them its own way."
                )
            if self.compute_dtype == torch.float32 and not isinstance(self, FSDPModule):
                head = None if self.value_head else self.model.get_output_embeddings()
                self.kernels.tune(self, head, lambda: not self._mismatch(expected))
            if pack and (obstacle := prefix_sharing_obstacle(self.model, max_length) or self._try_packing(expected)):
                self.notes.append(f"The learner takes the plain, padded path for this model, because {obstacle}.")

    def _try_packing(self, expected: Tensor) -> str | None:
        self.packed = True
        with attention_implementation(self.model, tree_attention.NAME):
            obstacle = self._mismatch(expected)
        self.packed = not obstacle
        if self.packed:
            self.model.set_attn_implementation(tree_attention.NAME)
        return obstacle

    def _mismatch(self, expected: Tensor) -> str | None:
        try:
            return None if agree(self(_PROBE)[0], expected, self.compute_dtype) else "packing changes its output"
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            if reset := getattr(self, "reset_iter_state", None):
                reset()  # FSDP was left in mid-pass
            return f"packing fails on it ({error})"

    def _packed_inputs(self, sequences: Sequence[TokenSequence]) -> tuple[dict[str, Any], Tensor]:
        tree = PrefixTree(sequences)
        inputs = {
            "input_ids": self._tensor(tree.tokens[None]),
            "position_ids": self._tensor(tree.positions[None]),
            "tree": self.kernels.attention(tree, self.device, self.compute_dtype),
        }
        return inputs, self._tensor(tree.predictors)

    def _padded_inputs(self, sequences: Sequence[TokenSequence]) -> tuple[dict[str, Any], Tensor]:
        """A causal model cannot see padding on the right, so it needs no mask."""
        width = max(len(sequence.inputs) for sequence in sequences)
        padded = np.stack([np.pad(sequence.inputs, (0, width - len(sequence.inputs))) for sequence in sequences])
        positions = [index * width + sequence.predictors for index, sequence in enumerate(sequences)]
        return {"input_ids": self._tensor(padded)}, self._tensor(np.concatenate(positions))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self.device)
