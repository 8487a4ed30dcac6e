"""The rule of partial rollouts: which draws are open, when a step ends, and which groups it takes.

Time is counted in rounds, in each of which every open episode samples the same number of tokens. So the rule depends
only on the config, the answers' lengths and the filter's verdicts.
"""

import math
from collections.abc import Collection, Iterable


class Window:
    """Keeps a number of draws open across steps, such that each can be trained on before it grows too stale.

    It only counts, and so needs no model to be tested.

    >>> window = Window(step=1, next_draw=0, quota=1, size=2, carry=1)
    >>> list(window.open_draws())
    [0, 1]
    >>> window.record(1, is_kept=True)
    >>> window.is_ready, window.take(), window.running
    (True, [1], [0])
    """

    def __init__(
        self,
        *,
        step: int,
        next_draw: int,
        quota: int,
        size: int,
        carry: int,
        cap: int | None = None,
        end: int | None = None,
        opened_in: dict[int, int] | None = None,
    ) -> None:
        """`quota` is the groups of a batch, and `size` the most draws that run at once.

        A draw is trained on at most `carry` steps after the one that opened it. `cap` is the most draws that a step
        examines, and `end` the first draw past the last epoch. `opened_in` has the draws that a checkpoint left open.
        """
        self.step, self._next_draw = step, next_draw
        self._quota, self._size, self._carry = quota, size, carry
        self._cap = cap or math.inf
        self._end = math.inf if end is None else end
        self.opened_in = dict(opened_in or {})
        """In draw order, each draw that is running or waits for a batch, with the step that opened it."""
        self.kept: set[int] = set()
        """Those of them that have ended and passed the filter."""
        self._dropped = 0  # in this step
        self.has_run_out = False
        """Whether `end` has kept a draw from being opened."""

    @property
    def running(self) -> list[int]:
        return [draw for draw in self.opened_in if draw not in self.kept]

    @property
    def at_cap(self) -> bool:
        return self._dropped + len(self.opened_in) >= self._cap

    @property
    def is_ready(self) -> bool:
        """Whether the step ends now: it has a batch, and the later steps can take the other draws in time."""
        if len(self.kept) < self._quota:
            return False
        batch = set(self._oldest_kept())
        return self.can_train_in_time((draw for draw in self.opened_in if draw not in batch), self.step + 1)

    def can_train_in_time(self, draws: Iterable[int], first_step: int) -> bool:
        """Return whether batches from `first_step` on have room for these draws, in order, even if all are kept."""
        return all(
            first_step + place // self._quota <= self.opened_in[draw] + self._carry for place, draw in enumerate(draws)
        )

    def may_end_with_round(self, going_on: Collection[int], dropped: int) -> bool:
        """Return whether the step could still end with the current round, of which only a part is known.

        `going_on` are the draws that outlast the round, and `dropped` counts those that ended in it and failed the
        filter. Once this is False, the next round is certain to have the same weights, and may begin.
        """
        most_kept = len(self.opened_in) - len(going_on) - dropped
        return most_kept >= self._quota and self.can_train_in_time(sorted(going_on), self.step + 1)

    def open_draws(self) -> range:
        """Open the draws that join the next round, and return them."""
        unfinished = len(self.opened_in)
        count = min(
            self._size - (unfinished - len(self.kept)),
            (self._carry + 1) * self._quota - unfinished,  # more could not all be trained on in time
            self._cap - self._dropped - unfinished,
        )
        left = self._end - self._next_draw
        self.has_run_out |= count > left
        draws = range(self._next_draw, self._next_draw + max(int(min(count, left)), 0))
        self._next_draw = draws.stop
        self.opened_in |= dict.fromkeys(draws, self.step)
        return draws

    def record(self, draw: int, is_kept: bool) -> None:
        """Note that a draw has ended, and whether its group passed the filter."""
        if is_kept:
            self.kept.add(draw)
        else:
            del self.opened_in[draw]
            self._dropped += 1

    def take(self) -> list[int]:
        """Remove the oldest kept draws, up to a batch, and return them. The count towards the cap begins again."""
        batch = self._oldest_kept()
        for draw in batch:
            self.kept.remove(draw)
            del self.opened_in[draw]
        self._dropped = 0
        return batch

    def _oldest_kept(self) -> list[int]:
        return sorted(self.kept)[: self._quota]
