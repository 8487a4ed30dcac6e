"""The state of a request while the torch engine works on it."""

import random
from collections.abc import Hashable
from typing import Any

import numpy as np

from verl_ext.core.columns import SAMPLING_MASK, Columns, Ragged
from verl_ext.engines.base import Completion, FinishReason, Request
from verl_ext.engines.torch.prefix_cache import Node


class Sequence:
    """A request's tokens so far, its random numbers, and its path of nodes in the prefix cache."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens, self._prompt_keys = list(request.prompt.tokens), request.prompt.keys
        self.log_probs: list[float] = []
        self.masks: list[np.ndarray] = []
        """For each sampled token, the ids that truncation kept, if the request asks for them."""
        self._random, self._uniforms = random.Random(request.seed), list[float]()
        self.path: list[Node] = []
        self.slots = np.empty(len(self.tokens) + request.sampling.max_tokens, dtype=np.int64)
        self.seen = 0
        """The number of tokens whose cache slots the runner has looked up."""
        self.drafted = 0
        """During a pass, how many of the last tokens are drafts."""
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

    def completion(self, reason: FinishReason) -> Completion:
        columns: Columns = {SAMPLING_MASK: Ragged.of(self.masks)} if self.masks else {}
        return Completion(self.answer, self.log_probs, reason, columns)

    def key(self, position: int) -> int:
        """Return what the prefix cache compares at this position. For text, that is the token id."""
        return self._prompt_keys[position] if position < len(self._prompt_keys) else self.tokens[position]

    def is_observed(self, position: int) -> bool:
        """Return whether the token at this position was given to the model, and not sampled by it in this or an earlier
        turn.
        """
        return position < len(self._prompt_keys) and position not in self._sampled

    def observed_run(self, start: int) -> range:
        """Return the positions from `start` up to the next sampled token."""
        stop = start
        while self.is_observed(stop):
            stop += 1
        return range(start, stop)

    def kind(self, position: int, by_runs: bool) -> Hashable:
        """Return what a position's exact result depends on, besides the tokens up to it. Only equal kinds share a cache
        slot.

        Observed and sampled tokens go through different kernels. With `by_runs`, for recurrent models, a run of
        observed tokens is computed as a whole, so its first position depends on all of it.
        """
        observed = self.is_observed(position)
        if by_runs and observed and (position == 0 or not self.is_observed(position - 1)):
            return tuple(self._prompt_keys[position : self.observed_run(position).stop])
        return observed
