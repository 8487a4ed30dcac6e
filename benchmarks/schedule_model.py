"""The generation of a step on a simulated clock, under the default schedule and with partial rollouts.

Both run on the same model of an engine, which samples the oldest answers that fit its cache, and computes an evicted
context again. A group stays on one replica. Partial rollouts follow the real `Window`, and place a
new group as `OpenRollout` does.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from verl_ext.buffer.window import Window

DrawGroup = Callable[[], tuple[np.ndarray, bool]]
"""Makes up a group: its answers' lengths, and whether it passes the filter."""
_WARM_UP_STEPS = 2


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
    """The simulation advances by so many tokens at a time."""


class _Replica:
    """The unfinished answers on one replica, oldest first."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.draws, self._left, self.contexts, self.cached = (np.zeros(0, int) for _ in range(4))

    def add(self, draw: int, lengths: np.ndarray) -> None:
        prompts = np.full(len(lengths), self._engine.prompt)
        self.draws, self._left = np.append(self.draws, [draw] * len(lengths)), np.append(self._left, lengths)
        self.contexts, self.cached = np.append(self.contexts, prompts), np.append(self.cached, prompts)

    def sample(self, tokens: float) -> np.ndarray:
        """Let each answer sample up to so many tokens. Return the seconds, and those spent on evicted contexts."""
        engine, seconds = self._engine, np.zeros(2)
        allowed = np.minimum(self._left, tokens).astype(int)
        while len(waiting := np.flatnonzero(allowed)):
            fits = np.cumsum(self.contexts[waiting] + engine.tick) <= engine.cache_tokens
            running = waiting[fits][: engine.slots]
            sampled = np.minimum(allowed[running], engine.tick)
            shares = sampled / sampled.max()
            step_s = engine.decoding_step_s(shares.sum(), shares @ (self.contexts[running] + sampled / 2))
            recomputing_s = (self.contexts[running] - self.cached[running]).sum() * engine.prefill_s_per_token
            seconds += sampled.max() * step_s + recomputing_s, recomputing_s
            allowed[running] -= sampled
            self._left[running] -= sampled
            self.contexts[running] += sampled
            self.cached[running] = np.where(self._left[running] > 0, self.contexts[running], 0)
            self._evict(running)
        is_open = self._left > 0
        self.draws, self._left = self.draws[is_open], self._left[is_open]
        self.contexts, self.cached = self.contexts[is_open], self.cached[is_open]
        return seconds

    def _evict(self, running: np.ndarray) -> None:
        if (excess := self.cached.sum() - self._engine.cache_tokens) > 0:
            idle = np.setdiff1d(np.flatnonzero(self.cached), running)[::-1]
            evicted = np.clip(excess - (self.cached[idle].cumsum() - self.cached[idle]), 0, self.cached[idle])
            self.cached[idle] -= evicted.astype(int)


def on_policy_step(engine: Engine, replicas: int, quota: int, draw_group: DrawGroup) -> dict[str, float]:
    """Simulate a step that starts exactly the draws that it needs. A real one cannot know them, and starts more."""
    pool, draw, kept = [_Replica(engine) for _ in range(replicas)], 0, 0
    while kept < quota:
        lengths, is_kept = draw_group()
        pool[draw % replicas].add(draw, lengths)
        draw, kept = draw + 1, kept + is_kept
    seconds, recomputing = max((replica.sample(np.inf) for replica in pool), key=lambda seconds: seconds[0])
    return {"generation": seconds, "recomputing": recomputing}


def partial_steps(
    engine: Engine, replicas: int, window: Window, round_tokens: int, draw_group: DrawGroup, steps: int
) -> dict[str, float]:
    """Return the mean of so many steps, after the first few. Each round waits for its slowest replica."""
    pool = [_Replica(engine) for _ in range(replicas)]
    verdicts: dict[int, bool] = {}
    rows = []
    for _ in range(_WARM_UP_STEPS + steps):
        seconds = np.zeros(2)
        while not window.is_ready:
            for draw in window.open_draws():
                lengths, verdicts[draw] = draw_group()
                min(pool, key=lambda replica: (replica.contexts + engine.max_response // 3).sum()).add(draw, lengths)
            seconds += max((replica.sample(round_tokens) for replica in pool), key=lambda seconds: seconds[0])
            for draw in set(window.running).difference(*(replica.draws.tolist() for replica in pool)):
                window.record(draw, verdicts[draw])
        rows.append(seconds)
        window.take()
        window.step += 1
        for replica in pool:  # new weights
            replica.cached[:] = 0
    seconds, recomputing = np.mean(rows[_WARM_UP_STEPS:], axis=0)
    return {"generation": seconds, "recomputing": recomputing}
