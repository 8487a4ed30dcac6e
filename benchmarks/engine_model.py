"""Replicas of a generation engine on a simulated clock.

A replica samples the oldest answers that fit its cache, and computes an evicted context again. A group stays on one
replica. Time advances in ticks of many tokens, which each replica takes at its own pace.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Engine:
    """A replica's limits, and what its work costs."""

    slots: int
    cache_tokens: float
    prompt: int
    max_response: int
    decoding_step_s: Callable[[int, float], float]
    """Gets the number of answers, and the sum of their contexts."""
    prefill_s_per_token: float
    tick: int
    """The most tokens that an answer samples in one tick."""


class Replica:
    """The answers on one replica, oldest first. Each array has an entry for every answer."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.draws, self.left, self.allowed, self.contexts, self.cached = np.zeros((5, 0), int)
        self.tick_ends: float | None = None
        self.recomputing_s = 0.0

    @property
    def open_draws(self) -> set[int]:
        return set(self.draws[self.left > 0].tolist())

    def add(self, draw: int, lengths: np.ndarray) -> None:
        """Add a group. It samples nothing until `allow` is called."""
        prompts = np.full(len(lengths), self._engine.prompt)
        self.draws, self.left = np.append(self.draws, [draw] * len(lengths)), np.append(self.left, lengths)
        self.contexts, self.cached = np.append(self.contexts, prompts), np.append(self.cached, prompts)
        self.allowed = np.append(self.allowed, np.zeros_like(lengths))

    def allow(self, draw: int, tokens: int) -> None:
        self.allowed[self.draws == draw] += tokens

    def abort(self, draw: int) -> None:
        self.left[self.draws == draw] = 0

    def begin_tick(self, now: float) -> None:
        """Choose the answers of the next tick, and set `tick_ends`, unless none may sample."""
        engine = self._engine
        table = np.stack([self.draws, self.left, self.allowed, self.contexts, self.cached])
        self.draws, self.left, self.allowed, self.contexts, self.cached = table[:, self.left > 0]
        if not len(waiting := np.flatnonzero(self.allowed)):
            return
        fits = np.cumsum(self.contexts[waiting] + engine.tick) <= engine.cache_tokens
        running = self._running = waiting[fits][: engine.slots]
        sampled = self._sampled = np.minimum(self.left, self.allowed)[running].clip(max=engine.tick)
        shares = sampled / sampled.max()
        step_s = engine.decoding_step_s(shares.sum(), shares @ (self.contexts[running] + sampled / 2))
        recomputing_s = (self.contexts[running] - self.cached[running]).sum() * engine.prefill_s_per_token
        self.recomputing_s += recomputing_s
        self.tick_ends = now + sampled.max() * step_s + recomputing_s

    def end_tick(self) -> None:
        running, sampled, self.tick_ends = self._running, self._sampled, None
        self.allowed[running] -= sampled
        self.left[running] = (self.left[running] - sampled).clip(min=0)  # it may have been aborted meanwhile
        self.contexts[running] += sampled
        self.cached[running] = self.contexts[running]
        self.cached[self.left == 0] = 0
        if (excess := self.cached.sum() - self._engine.cache_tokens) > 0:
            idle = np.setdiff1d(np.flatnonzero(self.cached), running)[::-1]
            evicted = np.clip(excess - (self.cached[idle].cumsum() - self.cached[idle]), 0, self.cached[idle])
            self.cached[idle] -= evicted.astype(int)


class Pool:
    """All replicas, and their common clock."""

    def __init__(self, engine: Engine, replicas: int) -> None:
        self.engine, self.replicas = engine, [Replica(engine) for _ in range(replicas)]
        self._now = 0.0

    def next_tick(self) -> Replica | None:
        """Advance to the earliest end of a tick, and return that replica. Return None if all are idle."""
        for replica in self.replicas:
            if replica.tick_ends is None:
                replica.begin_tick(self._now)
        ends = {replica: replica.tick_ends for replica in self.replicas if replica.tick_ends is not None}
        if not ends:
            return None
        first = min(ends, key=ends.__getitem__)
        self._now = ends[first]
        first.end_tick()
        return first

    def end_step(self) -> dict[str, float]:
        """Empty the caches, as new weights do. Return the step's seconds, and a replica's mean spent on contexts."""
        recomputing_s = float(np.mean([replica.recomputing_s for replica in self.replicas]))
        seconds, self._now = {"generation": self._now, "recomputing": recomputing_s}, 0.0
        for replica in self.replicas:
            replica.cached[:], replica.recomputing_s, replica.tick_ends = 0, 0.0, None
        return seconds
