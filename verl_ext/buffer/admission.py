"""Which draws make a batch, and how far ahead of it the workers run.

The batch is the first `quota` passing draws, in draw order. The keep rate only steers how many draws are
started, so neither it nor the order in which they finish can show in the result.
"""

import math
from collections.abc import Iterator

_PRIOR_RATE = 1 / 3
_SIGMAS = 4
# Spare draws, as a share of those expected: they shorten the wait, but where slots are scarce they are waste.
_SPARE_IF_AMPLE, _SPARE_IF_SCARCE = 0.25, 0.04
# A group's slots free up one by one, long before its slowest answer ends, so more groups run than would fit whole.
_GROUPS_A_PLACE = 8


class Admission:
    def __init__(
        self, *, cursor: int, quota: int, cap: int | None, end: int | None, places: float, filtering: bool
    ) -> None:
        """`end` is the first draw past the last epoch; `places` is how many whole groups the engines hold at once."""
        self._quota, self._cap, self._end = quota, cap or math.inf, math.inf if end is None else end
        self._places, self._filtering = places, filtering
        self._start = self.cursor = self._next = cursor
        self.kept = 0
        self.running: set[int] = set()
        self._finished: dict[int, bool] = {}
        self._passed, self._seen = _PRIOR_RATE * 3, 3.0
        self._results = 0
        """Since the batch began."""

    @property
    def full(self) -> bool:
        return self.kept == self._quota

    @property
    def at_cap(self) -> bool:
        return self.cursor - self._start >= self._cap

    @property
    def decided(self) -> bool:
        return self.full or self.at_cap or self.cursor >= self._end

    def launch(self, batches_ahead: int = 0) -> range:
        """Return the draws to start now, for this batch and so many more."""
        batches = 1 + batches_ahead
        needed = self._quota * batches - self.kept - sum(self._finished.values())
        limit = min(self._start + self._cap * batches, self._end) - self._next
        count = int(min(self._wanted(needed) - len(self.running), limit)) if needed > 0 else 0
        draws = range(self._next, self._next + max(count, 0))
        self._next = draws.stop
        self.running.update(draws)
        return draws

    def record(self, draw: int, passed: bool) -> None:
        self.running.remove(draw)
        self._finished[draw] = passed
        self._passed += passed
        self._seen += 1
        self._results += 1

    def redo(self, draw: int) -> None:
        """Take a finished draw as running again."""
        del self._finished[draw]
        self.running.add(draw)

    def advance(self) -> Iterator[int]:
        """Move the cursor over the finished draws that it can reach, and yield them."""
        while not self.decided and self.cursor in self._finished:
            self.kept += self._finished.pop(self.cursor)
            self.cursor += 1
            yield self.cursor - 1

    def surplus(self) -> set[int]:
        """Give up the running draws that can no longer be in this batch, and return them."""
        passing = sorted(draw for draw, passed in self._finished.items() if passed)
        needed = self._quota - self.kept
        if not self.decided and len(passing) < needed:
            return set()
        last = self.cursor - 1 if self.decided else passing[needed - 1]
        surplus = {draw for draw in self.running if draw > last}
        self.running -= surplus
        return surplus

    def next_batch(self, carry_over: bool) -> None:
        """Start at the cursor. Without `carry_over`, the draws past it will be launched again."""
        self._start, self.kept = self.cursor, 0
        weight = min(0.5, self._quota / self._seen)  # the policy is changing
        self._passed, self._seen, self._results = self._passed * weight, self._seen * weight, 0
        if not carry_over:
            self._next = self.cursor
            self._finished.clear()
            self.running.clear()

    def _wanted(self, needed: int) -> int:
        most = math.ceil(self._places * _GROUPS_A_PLACE)
        if not self._filtering:
            return min(needed, most)
        if self._results < self._places:  # the rate is still that of other weights, so nothing queues on its word
            most = min(most, max(math.ceil(self._places), needed))
        rate = max(self._passed / self._seen, 0.02)
        expected, whole_batch = needed / rate, self._quota / rate
        spread = math.sqrt(expected * (1 - rate) / rate * (1 + expected / self._seen))
        ample = self._places >= 3 * self._quota
        spare = min(_SIGMAS * spread, whole_batch * (_SPARE_IF_AMPLE if ample else _SPARE_IF_SCARCE))
        return min(max(round(expected + spare), needed), most)
