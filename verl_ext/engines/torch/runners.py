"""Two ways to get each running sequence's next logits: through the prefix cache, or one sequence at a time."""

import random
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_ext.engines.base import Request
from verl_ext.engines.torch import lean_decoder
from verl_ext.engines.torch.paged_attention import TILE, PagedAttention, Tile
from verl_ext.engines.torch.prefix_cache import Node
from verl_ext.models.architecture import logit_transform
from verl_ext.models.layers import decoder_of


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.log_probs: list[float] = []
        self.random = random.Random(request.seed)
        self.path: list[Node] = []
        self.slots = np.empty(len(self.tokens) + request.sampling.max_tokens, dtype=np.int64)
        self.seen = 0
        """Tokens that the runner has taken in."""
        self.past: Any = None
        self._sampled = {position for span in request.sampled for position in span}

    @property
    def answer(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def is_complete(self) -> bool:
        return bool(self.request.is_complete and self.request.is_complete(self.answer))

    def is_observed(self, position: int) -> bool:
        return position < len(self.request.prompt) and position not in self._sampled


class PagedRunner:
    """Runs every token that is not yet cached, of all sequences, in one forward pass, and a shared one once."""

    def __init__(self, model: Any, attention: PagedAttention, device: torch.device) -> None:
        self._model, self._attention, self._device = model, attention, device
        self._transform, self.lean = logit_transform(model), lean_decoder.suits(model)

    @torch.inference_mode()
    def __call__(self, sequences: list[Sequence]) -> tuple[Tensor, list[int]]:
        """Return logits, and which row of them belongs to each sequence."""
        rows: dict[Node, int] = {}
        inputs: list[tuple[int, int]] = []
        tiles: list[Tile] = []
        for sequence in sequences:
            slots, last = sequence.slots[: len(sequence.path)], len(sequence.path) - 1
            prompt_tiles: defaultdict[int, list[int]] = defaultdict(lambda: [-1] * TILE)
            for position in range(sequence.seen, last + 1):
                node = sequence.path[position]
                slots[position] = node.slot
                if node in rows or (node.computed and position < last):  # the last is run for its logits
                    continue
                rows[node] = len(inputs)
                inputs.append((sequence.tokens[position], position))
                if sequence.is_observed(position):
                    prompt_tiles[position // TILE][position % TILE] = rows[node]
                else:
                    tiles.append(Tile(position, [rows[node]], slots))
            tiles += [Tile(index * TILE, members, slots) for index, members in prompt_tiles.items()]
            sequence.seen = last + 1
        self._attention.prepare([node.slot for node in rows], tiles)
        hidden = self._decode(*torch.tensor(inputs, device=self._device).T)
        for node in rows:
            node.computed = True
        wanted, owners = np.unique([rows[sequence.path[-1]] for sequence in sequences], return_inverse=True)
        return self._transform(self._model.get_output_embeddings()(hidden[wanted])), owners.tolist()

    def _decode(self, tokens: Tensor, positions: Tensor) -> Tensor:
        decoder = decoder_of(self._model)
        if self.lean:
            return lean_decoder.decode(decoder, self._attention, tokens, positions)
        output = decoder(input_ids=tokens[None], position_ids=positions[None], use_cache=False, paged=self._attention)
        return output.last_hidden_state[0]


class PlainRunner:
    """The model's own forward pass and cache, for architectures that the paged path cannot run exactly."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device

    def __call__(self, sequences: list[Sequence]) -> tuple[Tensor, list[int]]:
        return torch.stack([self._advance(sequence) for sequence in sequences]), list(range(len(sequences)))

    def _advance(self, sequence: Sequence) -> Tensor:
        tokens = torch.tensor([sequence.tokens], device=self._device)
        if sequence.past is None:
            output = self._model(input_ids=tokens, use_cache=True)
        else:
            output = self._model(input_ids=tokens[:, -1:], past_key_values=sequence.past, use_cache=True)
        sequence.past = getattr(output, "past_key_values", None)
        return output.logits[0, -1].float()
