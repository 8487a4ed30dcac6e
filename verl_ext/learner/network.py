"""A transformers model as the learner calls it: rows in, one number a response token out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from verl_ext.kernels import tree_attention
from verl_ext.kernels.cpu.lean_layers import add_every_gradient, use_lean_layers
from verl_ext.kernels.log_probs import CHUNK_LOGITS, chunked_log_probs
from verl_ext.learner.packing import PrefixTree, Row
from verl_ext.models.architecture import LogitTransform, agree, attention_implementation, prefix_sharing_obstacle
from verl_ext.models.loading import one_thread

_PROBE = [
    Row(np.array(prompt), np.array(response)) for prompt, response in (([5, 6, 7], [8, 9, 4]), ([5, 6], [4, 7, 9]))
]


class Network(nn.Module):
    """Gives log-probs and entropies or, with a `value_head`, values. It starts on the plain path."""

    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, value_head: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.model, self.value_head = model, value_head
        self.device, self.compute_dtype = device, dtype
        self.packed = self.chunked = self.lean = self.side_by_side = False

    def forward(self, rows: Sequence[Row], temperature: float = 1.0) -> tuple[Tensor, ...]:
        targets = self._tensor(np.concatenate([row.response for row in rows]))
        inputs, positions = self._packed_inputs(rows) if self.packed else self._padded_inputs(rows)
        if self.value_head is None and not self.chunked:
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1).index_select(0, positions)
            log_probs = (LogitTransform()(logits) / temperature).log_softmax(-1)
            return log_probs.gather(1, targets[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)
        hidden = self.model.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
        if self.value_head is not None:
            return (self.value_head(hidden.index_select(0, positions))[:, 0].float(),)
        head, transform = self.model.get_output_embeddings(), LogitTransform.of(self.model)
        return chunked_log_probs(hidden, head, positions, targets, transform, temperature, self.lean)

    @torch.no_grad()
    @one_thread()
    def choose_path(self, pack: bool, max_length: int) -> list[str]:
        """Turn on each fast path that matches the plain one on a probe, and say which do not."""
        expected, notes = self(_PROBE)[0], []
        self.chunked = True
        if self._mismatch(expected):
            self.chunked = False
            notes.append("The learner computes this model's full logits, because it transforms them in its own way.")
        if self.device.type == "cpu" and self.compute_dtype == torch.float32 and not isinstance(self, FSDPModule):
            use_lean_layers(self, True)
            self.lean = not self._mismatch(expected)
            use_lean_layers(self, self.lean)
        obstacle = prefix_sharing_obstacle(self.model, max_length) if pack else None
        if pack and not obstacle:
            self.packed = True
            with attention_implementation(self.model, tree_attention.NAME):
                obstacle = self._mismatch(expected)
            self.packed = not obstacle
        if self.packed:
            self.model.set_attn_implementation(tree_attention.NAME)
        elif obstacle:
            notes.append(f"The learner takes the plain, padded path for this model, because {obstacle}.")
        biased_head = self.value_head is None and self.model.get_output_embeddings().bias is not None
        self.side_by_side = self.packed and self.lean and add_every_gradient(self) and not biased_head
        return notes

    def has_few_logits(self, rows: Sequence[Row]) -> bool:
        """A pass keeps its turn at the head for all its chunks of logits, which would hold up one beside it."""
        vocabulary = 1 if self.value_head else len(self.model.get_output_embeddings().weight)
        return sum(len(row.response) for row in rows) * vocabulary <= 2 * CHUNK_LOGITS[self.device.type]

    def _mismatch(self, expected: Tensor) -> str | None:
        try:
            return None if agree(self(_PROBE)[0], expected, self.compute_dtype) else "packing changes its output"
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            if reset := getattr(self, "reset_iter_state", None):
                reset()  # FSDP was left in mid-pass
            return f"packing fails on it ({error})"

    def _packed_inputs(self, rows: Sequence[Row]) -> tuple[dict[str, Any], Tensor]:
        tree = PrefixTree(rows)
        inputs: dict[str, Any] = {
            "input_ids": self._tensor(tree.tokens[None]),
            "position_ids": self._tensor(tree.positions[None]),
        }
        if self.device.type == "cpu":
            inputs["tree"] = tree_attention.BlockAttention(tree, self.compute_dtype)
        else:
            inputs["tree"] = tree_attention.FlexAttention(tree, self.device)
        return inputs, self._tensor(tree.predictors)

    def _padded_inputs(self, rows: Sequence[Row]) -> tuple[dict[str, Any], Tensor]:
        """A causal model cannot see padding on the right, so it needs no mask."""
        inputs = [row.inputs for row in rows]
        width = max(map(len, inputs))
        padded = np.stack([np.pad(tokens, (0, width - len(tokens))) for tokens in inputs])
        positions = [
            index * width + len(row.prompt) - 1 + np.arange(len(row.response)) for index, row in enumerate(rows)
        ]
        return {"input_ids": self._tensor(padded)}, self._tensor(np.concatenate(positions))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self.device)
