"""The real admission code on a simulated clock, compared with sampling in whole rounds of three batches.

An engine slot writes one token a tick. Waiting answers take free slots in draw order. Lengths are log-normal, with a
factor shared by a group's answers, and cut at the paper's limit.
"""

import heapq
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from verl_ext.buffer.admission import Admission

BATCH, SIBLINGS, LIMIT, STEPS = 512, 16, 20480, 4
SLOTS = {"scarce": 1024, "ample": 1 << 17}


@dataclass
class Draws:
    """Made-up draws: the lengths of their answers, and whether each group passes the filter."""

    lengths: np.ndarray
    passes: np.ndarray

    @classmethod
    def make(cls, keep_rate: float, seed: int) -> "Draws":
        rng, count = np.random.default_rng(seed), int(2 * (STEPS + 3) * BATCH / keep_rate)
        lengths = np.exp(7.5 + 0.6 * rng.normal(size=(count, 1)) + 0.8 * rng.normal(size=(count, SIBLINGS)))
        return cls(lengths.clip(1, LIMIT).astype(int), rng.random(count) < keep_rate)


class Engine:
    """A simulated engine with a fixed number of slots."""

    def __init__(self, draws: Draws, slots: int) -> None:
        self._draws, self._slots, self.now = draws, slots, 0
        self._waiting: deque[tuple[int, int]] = deque()
        self._running: list[tuple[int, int, int]] = []  # end, draw, start
        self._unfinished: dict[int, int] = {}
        self.tokens: dict[int, int] = {}

    def submit(self, draws: Iterable[int]) -> None:
        for draw in draws:
            self._unfinished[draw], self.tokens[draw] = SIBLINGS, 0
            self._waiting.extend((draw, length) for length in self._draws.lengths[draw].tolist())

    def abort(self, draws: set[int]) -> None:
        if draws:
            for _, draw, start in self._running:
                self.tokens[draw] += (self.now - start) * (draw in draws)
            self._running = sorted(answer for answer in self._running if answer[1] not in draws)
            self._waiting = deque(answer for answer in self._waiting if answer[0] not in draws)

    def next_finished_group(self) -> int:
        while True:
            while self._waiting and len(self._running) < self._slots:
                draw, length = self._waiting.popleft()
                heapq.heappush(self._running, (self.now + length, draw, self.now))
            self.now, draw, start = heapq.heappop(self._running)
            self.tokens[draw] += self.now - start
            self._unfinished[draw] -= 1
            if not self._unfinished[draw]:
                return draw


def streaming(admission: Admission, draws: Draws, slots: int) -> tuple[int, int, int]:
    """Collect one batch as the replay buffer does. Return the ticks, all tokens, and those past the cursor."""
    engine = Engine(draws, slots)
    while not admission.decided:
        engine.submit(admission.launch())
        draw = engine.next_finished_group()
        admission.record(draw, bool(draws.passes[draw]))
        list(admission.advance())
        engine.abort(admission.surplus())
    admission.next_batch(carry_over=False)
    return (
        engine.now,
        sum(engine.tokens.values()),
        sum(n for draw, n in engine.tokens.items() if draw >= admission.cursor),
    )


def rounds(first: int, draws: Draws, slots: int) -> int:
    """Collect one batch in whole rounds, as verl does. Return the ticks."""
    engine, kept = Engine(draws, slots), 0
    while kept < BATCH:
        engine.submit(range(first, first := first + 3 * BATCH))
        kept += sum(draws.passes[engine.next_finished_group()] for _ in range(3 * BATCH))
    return engine.now


def measure(seeds: int) -> list[dict[str, float | str]]:
    rows = []
    for name, slots in SLOTS.items():
        for keep_rate in (0.2, 0.6, 0.9):
            steps = []
            for seed in range(seeds):
                draws = Draws.make(keep_rate, seed)
                admission = Admission(
                    cursor=0, quota=BATCH, cap=None, end=None, group_capacity=slots / SIBLINGS, filtering=True
                )
                steps += [
                    (rounds(admission.cursor, draws, slots), *streaming(admission, draws, slots)) for _ in range(STEPS)
                ]
            theirs, ours, tokens, wasted = np.array(steps).T
            row = {"slots": name, "keep_rate": keep_rate, "time": (ours / theirs).mean()}
            row |= {"worst_time": (ours / theirs).max(), "waste": wasted.sum() / tokens.sum()}
            rows.append(row | {"worst_waste": (wasted / tokens).max()})
    return rows
