"""Continuous batching: each step admits what fits, extends every running sequence, and drops the finished."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import Protocol, TypeVar

from torch import Tensor

from verl_ext.core.cache_usage import CacheUsage
from verl_ext.engines.base import Completion, FinishReason, Request, Sampling
from verl_ext.engines.torch.drafting import Drafter
from verl_ext.engines.torch.prefix_cache import PrefixCache
from verl_ext.engines.torch.sequence import Sequence
from verl_ext.engines.torch.token_choice import Choice, choose_tokens

T = TypeVar("T")


class Runner(Protocol):
    recurrent: bool
    overhead_rows: int
    """What a pass costs beside its rows, in rows; 0 if it takes no drafts."""

    def __call__(self, sequences: list[Sequence]) -> tuple[Tensor, list[int]]:
        """Return logits, and the row of them for each sequence's last token that is no guess, and for each guess."""

    def forget(self) -> None:
        """Drop what was computed with the present weights."""

    def release_memory(self) -> None: ...


def _priority(sequence: Sequence) -> int:
    return sequence.request.priority


def _by_sequence(items: list[T], sequences: Iterable[Sequence]) -> list[list[T]]:
    rest = iter(items)
    return [list(islice(rest, sequence.drafted + 1)) for sequence in sequences]


class Batcher:
    def __init__(self, runner: Runner, cache: PrefixCache, max_sequences: int, max_new_tokens: int) -> None:
        self.cache, self.runner = cache, runner
        self._max_sequences, self._max_new_tokens = max_sequences, max_new_tokens
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []
        self.drafter = Drafter(runner.overhead_rows) if runner.overhead_rows else None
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
        self._draft()
        self.usage.observe(1 - self.cache.available / self.cache.capacity, 0)
        ended = {}
        for sequence, choices in self._sample():
            if reason := self._accept(sequence, choices):
                ended[sequence.request.id] = self._finish(sequence, reason)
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
            if self.drafter:
                self.drafter.learn(sequence.tokens, len(sequence.tokens) - before + self.cache.available)
            bisect.insort(self._running, self._waiting.pop(0), key=_priority)

    def _extend(self, sequence: Sequence, position: int) -> None:
        kind = sequence.kind(position, self.runner.recurrent)
        reusable = sequence.is_observed(position) or sequence.request.goes_on
        self.cache.extend(sequence.path, sequence.key(position), kind, reusable)

    def _draft(self) -> None:
        if not self.drafter or self.cache.available < 16 * len(self._running):
            return
        rows = len({sequence.path[-1] for sequence in self._running})
        for sequence in self._running:
            room = sequence.request.sampling.max_tokens - len(sequence.log_probs) - 1
            for guess in self.drafter.draft(sequence.tokens, rows, room):
                if guess in sequence.request.sampling.stop_ids:
                    break
                sequence.tokens.append(guess)
                sequence.drafted += 1
                self._extend(sequence, len(sequence.tokens) - 1)

    def _sample(self) -> Iterator[tuple[Sequence, list[Choice]]]:
        """Yield each running sequence, with what it draws at its end and after each guess."""
        logits, rows = self.runner(self._running)
        alike: defaultdict[Sampling, dict[Sequence, list[int]]] = defaultdict(dict)
        for sequence, own in zip(self._running, _by_sequence(rows, self._running), strict=True):
            alike[sequence.request.sampling][sequence] = own
        for sampling, members in alike.items():
            own_logits, own_rows = logits, [row for own in members.values() for row in own]
            if len(alike) > 1:
                own_logits, own_rows = logits[own_rows], list(range(len(own_rows)))
            uniforms = [uniform for sequence in members for uniform in sequence.uniforms()]
            choices = choose_tokens(own_logits, own_rows, uniforms, sampling)
            yield from zip(members, _by_sequence(choices, members), strict=True)

    def _accept(self, sequence: Sequence, choices: list[Choice]) -> FinishReason | None:
        """Take the choices up to the first that was not guessed, and drop what was computed past it."""
        guesses = [sequence.tokens.pop() for _ in range(sequence.drafted)][::-1]
        for (token, log_prob, mask), guess in zip_longest(choices, guesses):
            sequence.tokens.append(token)
            sequence.log_probs.append(log_prob)
            if mask is not None:
                sequence.masks.append(mask)
            self.tokens_generated += 1
            if self.drafter:
                self.drafter.learn_sampled(sequence.tokens)
            if (reason := sequence.finish_reason) or token != guess:
                break
        self.cache.release(sequence.path, keep=len(sequence.tokens) - 1)
        sequence.drafted, sequence.seen = 0, min(sequence.seen, len(sequence.path))
        return reason

    def _preempt(self, sequence: Sequence) -> None:
        """Free its slots. Computing them again later gives the same bits."""
        self.cache.release(sequence.path)
        self.usage.observe(1, 1)
        sequence.seen = 0
        bisect.insort_left(self._waiting, sequence, key=_priority)

    def _finish(self, sequence: Sequence, reason: FinishReason) -> Completion:
        self.cache.release(sequence.path)
        return sequence.completion(reason)
