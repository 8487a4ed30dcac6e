"""Continuous batching: each step admits what fits, gives every running sequence a token, and drops the finished."""

import bisect
from collections import defaultdict
from typing import Protocol

from torch import Tensor

from verl_ext.core.cache_usage import CacheUsage
from verl_ext.engines.base import Completion, FinishReason, Request, Sampling
from verl_ext.engines.torch.prefix_cache import PrefixCache
from verl_ext.engines.torch.sequence import Sequence
from verl_ext.engines.torch.token_choice import choose_tokens


class Runner(Protocol):
    recurrent: bool

    def __call__(self, sequences: list[Sequence]) -> tuple[Tensor, list[int]]:
        """Return logits, and which row of them belongs to each sequence."""

    def forget(self) -> None:
        """Drop what was computed with the present weights."""

    def release_memory(self) -> None: ...


def _priority(sequence: Sequence) -> int:
    return sequence.request.priority


class Batcher:
    def __init__(self, runner: Runner, cache: PrefixCache, max_sequences: int, max_new_tokens: int) -> None:
        self.cache, self.runner = cache, runner
        self._max_sequences, self._max_new_tokens = max_sequences, max_new_tokens
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []
        self.tokens_generated, self.usage = 0, CacheUsage()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def forget(self) -> None:
        self.cache.reset()
        self.runner.forget()

    def add(self, request: Request) -> None:
        if not 0 < len(request.prompt) <= self.cache.capacity - request.sampling.max_tokens:
            raise ValueError(f"A prompt of {len(request.prompt)} tokens is empty or does not fit the KV cache.")
        bisect.insort(self._waiting, Sequence(request), key=_priority)

    def abort(self, request_ids: set[str]) -> dict[str, Completion]:
        ended: dict[str, Completion] = {}
        for queue in (self._waiting, self._running):
            ended |= {s.request.id: self._finish(s, "abort") for s in queue if s.request.id in request_ids}
            queue[:] = [sequence for sequence in queue if sequence.request.id not in request_ids]
        return ended

    def step(self) -> dict[str, Completion]:
        self._admit()
        self._sample()
        self.usage.observe(1 - self.cache.available / self.cache.capacity, 0)
        ended = {}
        for sequence in self._running:
            sampling = sequence.request.sampling
            if sequence.tokens[-1] in sampling.stop_ids or sequence.is_complete:
                ended[sequence.request.id] = self._finish(sequence, "stop")
            elif len(sequence.log_probs) == sampling.max_tokens:
                ended[sequence.request.id] = self._finish(sequence, "length")
        self._running = [sequence for sequence in self._running if sequence.request.id not in ended]
        while self.cache.available < len(self._running):
            self._preempt(self._running.pop())
        for sequence in self._running:
            self._extend(sequence, len(sequence.tokens) - 1)
        return ended

    def _admit(self) -> None:
        new_tokens = 0
        while self._waiting and len(self._running) < self._max_sequences and new_tokens < self._max_new_tokens:
            sequence, before = self._waiting[0], self.cache.available
            if before < len(sequence.tokens) + 8 * len(self._running):  # leave the others room to grow
                return
            for position in range(len(sequence.tokens)):
                self._extend(sequence, position)
            new_tokens += before - self.cache.available
            bisect.insort(self._running, self._waiting.pop(0), key=_priority)

    def _extend(self, sequence: Sequence, position: int) -> None:
        kind = sequence.kind(position, self.runner.recurrent)
        reusable = sequence.is_observed(position) or sequence.request.goes_on
        self.cache.extend(sequence.path, sequence.tokens[position], kind, reusable)

    def _sample(self) -> None:
        logits, rows = self.runner(self._running)
        alike: defaultdict[Sampling, list[int]] = defaultdict(list)
        for index, sequence in enumerate(self._running):
            alike[sequence.request.sampling].append(index)
        for sampling, members in alike.items():
            sequences, own_rows = [self._running[index] for index in members], [rows[index] for index in members]
            own_logits = logits
            if len(alike) > 1:
                own_logits, own_rows = logits[own_rows], list(range(len(members)))
            choices = choose_tokens(own_logits, own_rows, [s.random.random() for s in sequences], sampling)
            for sequence, (token, log_prob) in zip(sequences, choices, strict=True):
                sequence.tokens.append(token)
                sequence.log_probs.append(log_prob)
        self.tokens_generated += len(self._running)

    def _preempt(self, sequence: Sequence) -> None:
        """Free its slots. Computing them again later gives the same bits."""
        self.cache.release(sequence.path)
        self.usage.observe(1, 1)
        sequence.seen = 0
        bisect.insort_left(self._waiting, sequence, key=_priority)

    def _finish(self, sequence: Sequence, reason: FinishReason) -> Completion:
        self.cache.release(sequence.path)
        return Completion(sequence.answer, sequence.log_probs, reason)
