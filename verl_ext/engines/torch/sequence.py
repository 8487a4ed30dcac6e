"""The state of a request while the torch engine works on it.

A token is *observed* if it was given to the model, as a prompt or a tool's reply is. It is *sampled* if the model chose
it, in this turn or an earlier one.
"""

import random
from collections.abc import Hashable
from typing import Any

import numpy as np

from verl_ext.core.columns import ROUTED_EXPERTS, SAMPLING_MASK, Columns, PerPosition, Ragged
from verl_ext.engines.base import Completion, FinishReason, Request
from verl_ext.engines.torch.prefix_cache import Node
from verl_ext.engines.torch.routing import RoutingRecorder
from verl_ext.models.image_inputs import Placement


class Sequence:
    """A request's tokens so far, its random numbers, and its path of nodes in the prefix cache."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt.tokens)
        self._prompt_keys = request.prompt.keys
        self.log_probs: list[float] = []
        self.masks: list[np.ndarray] = []
        """For each sampled token, the ids that truncation kept, if the request asks for them."""
        self._routing: np.ndarray | None = None
        """The experts that each position went to, if the request asks for them."""
        self._random = random.Random(request.seed)
        self._uniforms: list[float] = []
        """The n-th number chooses the answer's n-th token, however often a draft has that position computed."""
        self.path: list[Node] = []
        self.slots = np.empty(len(self.tokens) + request.sampling.max_tokens, dtype=np.int64)
        """The cache slot of each position."""
        self.slots_filled = 0
        """How many entries of `slots` the runner has filled in."""
        self.drafted = 0
        """During a pass, how many of the last tokens are drafts."""
        self.placement: Placement
        """In a run with images, what they mean for each position. `Vision.prepare` sets it."""
        self.past: Any = None
        """The model's own cache, which only `PlainRunner` uses."""
        self._sampled = {position for span in request.sampled for position in span}

    @property
    def answer(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def is_complete(self) -> bool:
        return bool(self.request.is_complete and self.request.is_complete(self.answer))

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.tokens[-1] in self.request.sampling.stop_ids or self.is_complete:
            return "stop"
        return "length" if len(self.log_probs) == self.request.sampling.max_tokens else None

    def uniforms(self) -> list[float]:
        """Return the random numbers that choose the next token, and the token after each draft."""
        while len(self._uniforms) <= len(self.log_probs) + self.drafted:
            self._uniforms.append(self._random.random())
        return self._uniforms[len(self.log_probs) : len(self.log_probs) + self.drafted + 1]

    def record_routing(self, recorder: RoutingRecorder, start: int, routing: np.ndarray) -> None:
        """Keep the experts of the positions from `start` on."""
        if self.request.sampling.records_routing:
            if self._routing is None:
                self._routing = recorder.empty(len(self.slots))
            self._routing[start : start + len(routing)] = routing

    def completion(self, reason: FinishReason) -> Completion:
        columns: Columns = {SAMPLING_MASK: Ragged.of(self.masks)} if self.masks else {}
        if self._routing is not None and self.log_probs:
            entries = self._routing[self.request.recorded : len(self.tokens) - 1].copy()
            columns[ROUTED_EXPERTS] = PerPosition.ending_with(len(self.log_probs), entries)
        return Completion(self.answer, self.log_probs, reason, columns)

    def key(self, position: int) -> int:
        """Return what the prefix cache compares at this position. For text, that is the token id."""
        return self._prompt_keys[position] if position < len(self._prompt_keys) else self.tokens[position]

    def is_observed(self, position: int) -> bool:
        return position < len(self._prompt_keys) and position not in self._sampled

    def observed_run(self, start: int) -> range:
        """Return the positions from `start` up to the next sampled token."""
        stop = start
        while self.is_observed(stop):
            stop += 1
        return range(start, stop)

    def kind(self, position: int, recurrent: bool) -> Hashable:
        """Return what decides the rounding of a position's result, besides the tokens up to it.

        Two sequences share a cache slot only where their kinds are equal. The kind is usually whether the token is
        observed, since observed and sampled tokens go through different kernels. A recurrent model computes a run of
        observed tokens as a whole, so there the kind of a run's first position is the content of the whole run.
        """
        observed = self.is_observed(position)
        if recurrent and observed and (position == 0 or not self.is_observed(position - 1)):
            return tuple(self._prompt_keys[position : self.observed_run(position).stop])
        return observed
