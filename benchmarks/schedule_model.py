"""The generation of a step on simulated engines, with the real `Admission` or the real `Window` in charge."""

from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.engine_model import Pool, Replica
from verl_ext.buffer.admission import Admission
from verl_ext.buffer.window import Window

GroupOf = Callable[[int], tuple[np.ndarray, bool]]
"""Makes up a draw's group: its answers' lengths, and whether it passes the filter."""


def on_policy_steps(pool: Pool, admission: Admission, group_of: GroupOf) -> Iterator[dict[str, float]]:
    """Yield each step's seconds. Draws are started, placed and aborted as by `ReplayBuffer` and `Replicas`."""
    while True:
        placed: dict[Replica, set[int]] = {replica: set() for replica in pool.replicas}
        while not admission.decided:
            for draw in admission.launch():
                replica = min(placed, key=lambda replica: len(placed[replica]))
                replica.add(draw, group_of(draw)[0])
                replica.allow(draw, pool.engine.max_response)
                placed[replica].add(draw)
            ticked = pool.next_tick()
            assert ticked
            for draw in sorted(placed[ticked] - ticked.open_draws):
                placed[ticked].remove(draw)
                admission.record(draw, passed=group_of(draw)[1])
            list(admission.advance())
            for draw in admission.surplus():
                replica = next(replica for replica in placed if draw in placed[replica])
                replica.abort(draw)
                placed[replica].remove(draw)
        admission.next_batch(carry_over=False)
        yield pool.end_step()


class PartialSteps:
    """Plays rounds as `PartialBuffer` does, and places a new group as `OpenRollout` does."""

    def __init__(self, pool: Pool, window: Window, round_tokens: int, group_of: GroupOf) -> None:
        self._pool, self._window, self._round_tokens, self._group_of = pool, window, round_tokens, group_of
        self._replica_of: dict[int, Replica] = {}
        self._rounds: dict[int, int] = {}
        """The rounds that each running draw has played."""
        self._begun_early: set[int] = set()

    def __iter__(self) -> Iterator[dict[str, float]]:
        """Yield each step's seconds."""
        window = self._window
        while True:
            while not window.is_ready:
                for draw in window.open_draws():
                    self._open(draw)
                self._play_round()
            while self._pool.next_tick():  # the open answers finish their round
                pass
            window.take()
            window.step += 1
            yield self._pool.end_step()

    def _open(self, draw: int) -> None:
        expected_growth = self._pool.engine.max_response // 3
        replica = min(self._pool.replicas, key=lambda one: (one.contexts + expected_growth)[one.left > 0].sum())
        replica.add(draw, self._group_of(draw)[0])
        self._replica_of[draw], self._rounds[draw] = replica, 0

    def _play_round(self) -> None:
        window, pool = self._window, self._pool
        running = window.running
        for draw in set(running) - self._begun_early:
            self._replica_of[draw].allow(draw, self._round_tokens)
        self._begun_early = set()
        undecided = {one: {draw for draw in running if self._replica_of[draw] is one} for one in pool.replicas}
        going_on, ended = set[int](), set[int]()
        changed, may_be_last = pool.replicas, True
        while True:
            for replica in changed:
                going_on |= undecided[replica] & self._draws_past_their_round(replica)
                ended |= undecided[replica] - replica.open_draws
                undecided[replica] -= going_on | ended
            if may_be_last:
                may_be_last = window.may_end_with_round(going_on, sum(not self._group_of(draw)[1] for draw in ended))
            for draw in () if may_be_last else going_on - self._begun_early:
                self._replica_of[draw].allow(draw, self._round_tokens)
                self._begun_early.add(draw)
            if len(going_on) + len(ended) == len(running):
                break
            ticked = pool.next_tick()
            assert ticked
            changed = [ticked]
        for draw in going_on:
            self._rounds[draw] += 1
        for draw in sorted(ended):
            window.record(draw, is_kept=self._group_of(draw)[1])

    def _draws_past_their_round(self, replica: Replica) -> set[int]:
        """Return the draws with an answer that has used up the present round without ending."""
        rounds_played = (replica.contexts - self._pool.engine.prompt) // self._round_tokens
        is_open = replica.left > 0
        pairs = set(zip(replica.draws[is_open].tolist(), rounds_played[is_open].tolist(), strict=True))
        return {draw for draw, played in pairs if played > self._rounds[draw]}
