"""Two ways to get each running sequence's next logits: through the prefix cache, or one sequence at a time."""

from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_ext.engines.torch import lean_decoder
from verl_ext.engines.torch.invariant_layers import matmul_for
from verl_ext.engines.torch.invariant_operations import InvariantOperations
from verl_ext.engines.torch.paged_attention import TILE, PagedAttention, Tile
from verl_ext.engines.torch.prefix_cache import Node
from verl_ext.engines.torch.recurrence import Recurrence
from verl_ext.engines.torch.routing import RoutingRecorder
from verl_ext.engines.torch.sequence import Sequence
from verl_ext.engines.torch.vision import Vision
from verl_ext.models.architecture import Architecture
from verl_ext.models.image_inputs import Placement
from verl_ext.models.layers import cache_argument, decoder_of


def cache_dtype(model: Any) -> torch.dtype:
    """Return the dtype in which a `PagedRunner` keeps this model's keys and values."""
    return torch.float32 if lean_decoder.supports(model) else model.dtype


class PagedRunner:
    """Runs the uncached tokens of all sequences in one forward pass. A token that several of them share is run once."""

    def __init__(
        self,
        model: Any,
        capacity: int,
        max_sequences: int,
        deterministic: bool,
        recorder: RoutingRecorder | None = None,
        vision: Vision | None = None,
    ) -> None:
        architecture = Architecture.of(model)
        self._model, self._device, self._vision = model, model.device, vision
        self._looks_ahead = bool(vision and vision.reader.has_two_way_layers)
        is_two_way = vision.reader.is_two_way if vision else lambda _: False
        self.lean = lean_decoder.supports(model)
        self._attention = PagedAttention(capacity, model.device, cache_dtype(model), deterministic, is_two_way)
        self._transform_logits = architecture.logits
        self.recurrent = architecture.recurrent
        self.overhead_rows = lean_decoder.OVERHEAD_ROWS if self.lean else 0
        self.recurrence = Recurrence(model, max_sequences, deterministic) if self.recurrent else None
        self.operations = InvariantOperations(matmul_for, model.device) if deterministic else None
        self._recorder = recorder
        self._routing_by_slot = recorder.empty(capacity) if recorder else np.empty(0)

    @torch.inference_mode()
    def __call__(self, sequences: list[Sequence]) -> tuple[Tensor, list[int]]:
        rows: dict[Node, int] = {}  # the nodes that this pass computes, each with its row
        inputs: list[tuple[int, int]] = []  # each row's token and position
        tiles: list[Tile] = []
        # The last real token and the drafts run even if they are cached, because their logits are needed.
        # In a recurrent model, so does every token after the latest state that was kept.
        first_needed = [len(sequence.path) - 1 - sequence.drafted for sequence in sequences]
        starts = self.recurrence.plan(sequences) if self.recurrence else first_needed
        first_new = [sequence.slots_filled for sequence in sequences]
        placements: list[Placement] = []
        if self._vision:
            self._vision.prepare(sequence for sequence in sequences if not sequence.slots_filled)
        for sequence, start in zip(sequences, starts, strict=True):
            slots, first_row = sequence.slots[: len(sequence.path)], len(inputs)
            # By their number and `last_seen`. See `Tile.rows`.
            prompt_tiles: defaultdict[tuple[int, int], list[int]] = defaultdict(lambda: [-1] * TILE)
            for position in range(sequence.slots_filled, len(sequence.path)):
                node = sequence.path[position]
                slots[position] = node.slot
                if node in rows or (node.computed and position < start):
                    continue
                rows[node] = len(inputs)
                inputs.append((sequence.tokens[position], position))
                if sequence.is_observed(position):
                    prompt_tiles[position // TILE, self._last_seen(sequence, position)][position % TILE] = rows[node]
                else:
                    tiles.append(Tile(position, [rows[node]], slots))
            tiles += [Tile(index * TILE, members, slots, last) for (index, last), members in prompt_tiles.items()]
            if self._vision:
                placements.append(sequence.placement.select([position for _, position in inputs[first_row:]]))
            sequence.slots_filled = len(sequence.path)
        self._attention.prepare([node.slot for node in rows], tiles)
        tokens, positions = torch.tensor(inputs, device=self._device).T
        decode = partial(self._decode, tokens, positions, placements)
        hidden = self.recurrence.run(rows, decode) if self.recurrence else decode()
        for node in rows:
            node.computed = True
        if self._recorder:  # by slot, so that a cache hit brings the routing with which its keys and values were made
            self._routing_by_slot[[node.slot for node in rows]] = self._recorder.take()
            for sequence, first in zip(sequences, first_new, strict=True):
                sequence.record_routing(
                    self._recorder, first, self._routing_by_slot[sequence.slots[first : len(sequence.path)]]
                )
        needed_rows = [
            rows[node]
            for sequence, first in zip(sequences, first_needed, strict=True)
            for node in sequence.path[first:]
        ]
        distinct_rows, indices = np.unique(needed_rows, return_inverse=True)
        padded_rows = np.resize(distinct_rows, lean_decoder.padded(len(distinct_rows))) if self.lean else distinct_rows
        logits = self._model.get_output_embeddings()(hidden[padded_rows])[: len(distinct_rows)]
        return self._transform_logits(logits), indices.tolist()

    def reset(self) -> None:
        if self.recurrence:
            self.recurrence.reset()

    def release_memory(self) -> None:
        self._attention.release_memory()

    def _last_seen(self, sequence: Sequence, position: int) -> int:
        """Return `Tile.last_seen` for an observed token."""
        if self._looks_ahead and sequence.placement.image[position]:
            return int(sequence.placement.last_seen[position])
        return -1

    def _decode(self, tokens: Tensor, positions: Tensor, placements: list[Placement]) -> Tensor:
        """Return the last hidden states as [rows, hidden], for tokens and positions as [rows]."""
        decoder = decoder_of(self._model)
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        if self._vision:
            inputs = self._vision.decoder_inputs(decoder, tokens, Placement.join(placements))
        if self.lean:
            embeddings = inputs["inputs_embeds"][0] if "inputs_embeds" in inputs else decoder.embed_tokens(tokens)
            return lean_decoder.decode(decoder, self._attention, embeddings, positions)
        with self.operations or nullcontext():
            output = decoder(**inputs, use_cache=False, attend=self._attention)
        return output.last_hidden_state[0]


class PlainRunner:
    """Uses the model's own forward pass and cache, for architectures that paged attention cannot run exactly."""

    recurrent = False
    overhead_rows = 0

    def __init__(self, model: Any, recorder: RoutingRecorder | None = None, vision: Vision | None = None) -> None:
        self._model, self._device, self._recorder, self._vision = model, model.device, recorder, vision
        # The name under which `forward` takes and returns the cache depends on the version of transformers.
        self._cache_name = "cache" if cache_argument(model) == "cache" else "past_key_values"

    def reset(self) -> None:
        """There is nothing to drop, since each sequence holds its own cache."""

    def release_memory(self) -> None:
        pass

    def __call__(self, sequences: list[Sequence]) -> tuple[Tensor, list[int]]:
        return torch.stack([self._advance(sequence) for sequence in sequences]), list(range(len(sequences)))

    def _advance(self, sequence: Sequence) -> Tensor:
        tokens = torch.tensor([sequence.tokens], device=self._device)
        if self._vision and sequence.request.prompt.items:
            output, logits = self._advance_with_images(self._vision, sequence, tokens[0])
        else:
            cache = {} if sequence.past is None else {self._cache_name: sequence.past}
            output = self._model(input_ids=tokens[:, -1:] if cache else tokens, use_cache=True, **cache)
            logits = output.logits[0, -1].float()
        if self._recorder:
            routing = self._recorder.take()
            sequence.record_routing(self._recorder, len(sequence.tokens) - len(routing), routing)
        sequence.past = getattr(output, self._cache_name, None)
        return logits

    def _advance_with_images(self, vision: Vision, sequence: Sequence, tokens: Tensor) -> tuple[Any, Tensor]:
        """Return the decoder's output and the next logits. The wrapper's own `forward` would want pixels."""
        decoder, is_first = decoder_of(self._model), sequence.past is None
        if is_first:
            vision.prepare([sequence])
        new = slice(0 if is_first else len(tokens) - 1, len(tokens))
        placement = sequence.placement.select(new)
        inputs = vision.decoder_inputs(decoder, tokens[new], placement)
        if is_first and vision.reader.has_two_way_layers:
            inputs["attention_mask"] = vision.reader.dense_masks(placement.last_seen[None], inputs["inputs_embeds"])
        output = decoder(**inputs, use_cache=True, **{self._cache_name: sequence.past})
        logits = self._model.get_output_embeddings()(output.last_hidden_state[0, -1])
        return output, Architecture.of(self._model).logits(logits)
