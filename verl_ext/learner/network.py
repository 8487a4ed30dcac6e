"""A transformers model as the learner calls it: it takes sequences, and gives scores for each of their targets."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from verl_ext.core.columns import SAMPLING_MASK, Ragged, concatenate
from verl_ext.core.errors import RunError
from verl_ext.kernels import kernels_for
from verl_ext.kernels.attention import IMPLEMENTATION_NAME
from verl_ext.kernels.fused_head import FusedHead
from verl_ext.kernels.log_probs import Head, LogitTransform, RowReducer, ban_bias
from verl_ext.kernels.prefix_tree import TokenSequence
from verl_ext.kernels.sampling_mask import log_probs_within, rows_within
from verl_ext.kernels.transfers import to_device
from verl_ext.learner.internals import attention_implementation
from verl_ext.learner.layouts import Layout, PaddedLayout, TreeLayout
from verl_ext.learner.routers import Routers, Routing
from verl_ext.learner.sequence_split import SequenceSplit
from verl_ext.learner.upcasting import computing_in_float32
from verl_ext.learner.vision import BatchImages, Vision
from verl_ext.models.architecture import PROBE_ERRORS, Architecture, agree, describe_probe_error
from verl_ext.models.layers import decoder_of, mixers_of
from verl_ext.models.shape import shape_of

Consensus = Callable[[str | None], str | None]
"""A collective that takes this rank's reason to reject a fast path, or None, and returns that of any rank."""

# Two short sequences with a shared prefix and three targets each, on which a fast path must match the plain one.
_PROBE = [
    TokenSequence.of(np.array(tokens), np.arange(len(tokens)) >= len(tokens) - 3)
    for tokens in ([5, 6, 7, 8, 9, 4], [5, 6, 4, 7, 9])
]


class Scores(NamedTuple):
    """What a network gives for a micro-batch. Each tensor has one row for each target token."""

    main: Tensor
    """The target's log-prob, within its sampling mask if masks are replayed. A critic gives its value here."""
    entropy: Tensor | None = None
    """The entropy over the whole vocabulary."""
    reduced: Tensor | None = None
    """What the caller's reducer made of the position's log-probs."""
    full_log_probs: Tensor | None = None
    """The target's log-prob over the whole vocabulary. It is given only if masks are replayed."""
    routing: Routing | None = None
    """What the routers did, if the network watches them. Unlike the tensors, it covers every input."""


class Network(nn.Module):
    """Wraps a model to give log-probs and entropies or, with a `value_head`, values.

    It starts on the plain path, with padded rows and full logits. `choose_path` turns on the prefix tree (`packed`) and
    chunked logits (`chunked`).
    """

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        value_head: nn.Module | None = None,
        vision: Vision | None = None,
        banned_ids: tuple[int, ...] = (),
    ) -> None:
        """The softmax leaves out `banned_ids`, as the engine's does."""
        super().__init__()
        self.model, self.value_head, self.vision = model, value_head, vision
        self.tower = vision.tower if vision and not vision.cache else None
        """A vision tower whose weights change. It is sharded, saved and sent with the rest of the network."""
        self.device, self.compute_dtype, self.kernels = device, dtype, kernels_for(device.type)
        self.architecture, self.shape = Architecture.of(model), shape_of(model)
        self._ban = ban_bias(banned_ids, self.shape.vocabulary).to(device) if banned_ids else None
        self.packed = self.chunked = False
        self.split: SequenceSplit | None = None
        self.routers: Routers | None = None
        self.notes: list[str] = []
        self._layout: Layout | None = None
        """The layout of the latest pass. Recurrent layers read it, also when the backward pass recomputes them."""
        for mixer in mixers_of(model).values():
            mixer.forward = partial(self._through_mixer, mixer.forward)

    @property
    def outputs_per_token(self) -> int:
        return 1 if self.value_head else len(self.model.get_output_embeddings().weight)

    def forward(
        self,
        sequences: Sequence[TokenSequence],
        temperature: float = 1.0,
        reducer: RowReducer | None = None,
        replays: bool = False,
    ) -> Scores:
        """With `replays`, the pass follows the sampling masks and the routed experts that the sequences have."""
        sequences = [sequence.within(self.shape.vocabulary) for sequence in sequences]
        layout = self._layout = (
            TreeLayout(sequences, self.kernels, self.device, self.split)
            if self.packed
            else PaddedLayout(sequences, self.device)
        )
        images = self._read_images(sequences)
        if self.value_head is not None:
            hidden = self._hidden_states(layout, images).index_select(0, self._indices(layout.predictors))
            return Scores(layout.complete(self.value_head(hidden)[:, 0].float()))
        masks: Any = None
        if replays and any(SAMPLING_MASK in sequence.columns for sequence in sequences):
            masks = layout.local_rows(concatenate([sequence.columns[SAMPLING_MASK] for sequence in sequences]))
        score = self._score_in_chunks if self.chunked else self._score_with_full_logits
        if self.routers:
            self.routers.begin(layout, self.split, sequences if replays else ())
        scores = score(layout, images, temperature, reducer, masks)
        if self.vision and self.tower and isinstance(self, FSDPModule):
            scores = scores._replace(main=scores.main + self.vision.zero())
        *tensors, _ = scores
        # Copies, because FSDP warns of outputs that are views.
        complete = [None if part is None else layout.complete(part).clone() for part in tensors]
        return Scores._make([*complete, self.routers.end() if self.routers else None])

    def watch_routers(self, keeps_logits: bool) -> None:
        """From now on, replay the sequences' routed experts and report each pass's routing. This is a collective."""
        if self.shape.experts:
            self.routers = Routers(self.model, self.shape.experts, self.device, keeps_logits)
            with torch.no_grad():
                self(_PROBE)  # raises if the routers cannot be followed

    def choose_path(self, pack: bool, on_any_rank: Consensus = lambda reason: reason) -> None:
        """Turn on each fast path that matches the plain one on a probe, and note those that do not.

        The prefix tree is tried only if `pack` is true.
        """
        with torch.no_grad(), self.kernels.loading():
            expected = self._probe()
            self.chunked = True
            if on_any_rank(self._mismatch(expected)):
                self.chunked = False
                self.notes.append(
                    "The learner computes this model's full logits, since the model transforms them in an unknown way."
                )
            if self.compute_dtype == torch.float32 and not isinstance(self, FSDPModule):
                head = None if self.value_head else self.model.get_output_embeddings()
                self.kernels.tune(self, head, lambda: not self._mismatch(expected))
            if pack and (reason := self.architecture.unsupported_reason or self._try_packing(expected, on_any_rank)):
                self.notes.append(f"The learner takes the plain, padded path for this model, because {reason}.")

    def use_tree(self, packed: bool) -> None:
        """Switch between the prefix tree, which needs our attention implementation, and padded rows."""
        decoder = decoder_of(self.model)
        if packed:
            self._default_attention = attention_implementation(decoder.config)
        decoder.set_attn_implementation(IMPLEMENTATION_NAME if packed else self._default_attention)
        self.packed = packed

    def _score_with_full_logits(
        self,
        layout: Layout,
        images: BatchImages | None,
        temperature: float,
        reducer: RowReducer | None,
        masks: Ragged | None,
    ) -> Scores:
        if images:  # a wrapper's own `forward` would want pixels
            logits = self.architecture.logits(self.model.get_output_embeddings()(self._hidden_states(layout, images)))
        else:
            logits = self.model(**layout.inputs, use_cache=False).logits.flatten(0, 1)
        if self._ban is not None:
            logits = logits + self._ban.to(logits.dtype)
        upcast = LogitTransform()  # the model has applied its own scale and cap, so this only converts to float32
        # These log-probs are [targets, vocabulary]. One expression, so that no intermediate of that size stays alive.
        rows = (upcast(logits.index_select(0, self._indices(layout.predictors))) / temperature).log_softmax(-1)
        log_probs = rows.gather(1, self._indices(layout.targets)[:, None])[:, 0]
        entropy = -(rows.exp() * rows).sum(-1)
        if masks is None:
            return Scores(log_probs, entropy, reducer(rows) if reducer else None)
        kept = rows[self._indices(masks.row_numbers), self._indices(masks.values)]
        reduced = reducer(rows_within(rows, masks)) if reducer else None
        return Scores(log_probs_within(log_probs, kept, masks), entropy, reduced, log_probs)

    def _score_in_chunks(
        self,
        layout: Layout,
        images: BatchImages | None,
        temperature: float,
        reducer: RowReducer | None,
        masks: Ragged | None,
    ) -> Scores:
        hidden, positions = self._hidden_states(layout, images), layout.predictors
        make_head = FusedHead if self.kernels.fuses_head else Head
        head = make_head(
            self.model.get_output_embeddings(), self.architecture.logits, temperature, self.kernels, self._ban
        )
        if masks is None:
            scores = Scores(*head(hidden, positions, layout.targets))
        else:
            # A mask's tokens are further targets at the sampled token's position, so they share its logits.
            count = len(positions)
            targets = np.append(layout.targets, masks.values)
            log_probs, entropy = head(hidden, np.append(positions, positions.repeat(masks.lengths)), targets)
            sampled = log_probs[:count]
            scores = Scores(
                log_probs_within(sampled, log_probs[count:], masks), entropy[:count], full_log_probs=sampled
            )
        return scores._replace(reduced=head.reduce_rows(hidden, positions, reducer, masks)) if reducer else scores

    def _read_images(self, sequences: Sequence[TokenSequence]) -> BatchImages | None:
        if not any(sequence.items for sequence in sequences):
            return None
        if not self.vision:
            raise RunError(
                f"{self.model.name_or_path} cannot read images, but must score an episode that has one. Name a model "
                "that can, or with several teachers give such rows to one that can."
            )
        return self.vision.read(sequences)

    def _hidden_states(self, layout: Layout, images: BatchImages | None) -> Tensor:
        decoder = decoder_of(self.model)
        inputs = layout.inputs_with(images, decoder) if images else layout.inputs
        if self.packed:
            # transformers waits for the GPU to look for packed sequences unless it gets a mask, and in a recurrent
            # model to look for padding if that mask has two dimensions. Our attention reads no mask.
            mask = torch.ones_like(layout.inputs["input_ids"], dtype=torch.bool)
            inputs = inputs | {"attention_mask": mask[None] if self.architecture.recurrent else mask}
        return decoder(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)

    def _indices(self, values: np.ndarray) -> Tensor:
        return to_device(values.astype(np.int64), self.device)

    def _through_mixer(
        self, forward: Callable[..., Tensor], hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Replace the `forward` of a mixer, which is a recurrent or convolutional layer."""
        if isinstance(self._layout, TreeLayout):
            return self._layout.through_mixer(forward, hidden_states)
        return forward(hidden_states, *args, **kwargs)

    def _try_packing(self, expected: Tensor, on_any_rank: Consensus) -> str | None:
        """Switch to the prefix tree, or return the reason why it cannot be used."""
        self.use_tree(packed=True)
        if reason := on_any_rank(self._mismatch(expected)):
            self.use_tree(packed=False)
        return reason

    def _probe(self) -> Tensor:
        with computing_in_float32(self):
            return self(_PROBE).main

    def _mismatch(self, expected: Tensor) -> str | None:
        """Return how the current path fails to give the expected scores on the probe, or None if it gives them."""
        try:
            is_right = agree(self._probe(), expected)
            # The probe ran in float32, so the path must also be shown to work in the dtype of training.
            is_finite = self.compute_dtype == torch.float32 or bool(self(_PROBE).main.isfinite().all())
            return None if is_right and is_finite else "packing changes its output"
        except PROBE_ERRORS as error:
            if reset := getattr(self, "reset_iter_state", None):
                reset()  # the error left FSDP in the middle of a pass
            return f"packing fails on it ({describe_probe_error(error)})"
