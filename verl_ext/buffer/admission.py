"""Which draws make a batch, and how far ahead of it the workers run.

The batch is the first `quota` passing draws, in draw order. The keep rate only steers how many draws are
started, so neither it nor the order in which they finish can show in the result.
"""

import math
from collections.abc import Iterator

# The estimate of the keep rate starts as if one of three draws had passed.
_PRIOR_KEEP_RATE, _PRIOR_DRAWS = 1 / 3, 3.0
_MIN_KEEP_RATE = 0.02
_SIGMAS = 4  # standard deviations of extra draws to start
# Extra draws shorten the wait for a full batch, but waste work when the engines have few free slots.
# These are their limits, as a share of the draws that a batch is expected to need.
_SPARE_IF_AMPLE, _SPARE_IF_SCARCE = 0.25, 0.04
# A group's slots free up long before its slowest answer ends, so we start this many times the groups that would fit.
_OVERSUBSCRIPTION = 8


class Admission:
    """Decides which draws to start and which of them make the batch.

    It only counts, and so needs no model to be tested.
    """

    def __init__(
        self, *, cursor: int, quota: int, cap: int | None, end: int | None, group_capacity: float, filtering: bool
    ) -> None:
        """`quota` is the groups of a batch, and `cap` the most draws to examine for one.

        `end` is the first draw past the last epoch. `group_capacity` is how many groups the engines hold at once.
        """
        self._quota = quota
        self._cap = cap or math.inf
        self._end = math.inf if end is None else end
        self._group_capacity = group_capacity
        self._filtering = filtering
        self._batch_start = self.cursor = self._next_to_launch = cursor
        self.kept = 0
        """The number of this batch's groups that the cursor has passed."""
        self.running: set[int] = set()
        self._finished: dict[int, bool] = {}
        """For each finished draw that the cursor has not passed, whether its group passed the filter."""
        # The estimated keep rate is `_passed / _seen`.
        self._passed = _PRIOR_KEEP_RATE * _PRIOR_DRAWS
        self._seen = _PRIOR_DRAWS
        self._finished_this_batch = 0

    @property
    def full(self) -> bool:
        return self.kept == self._quota

    @property
    def at_cap(self) -> bool:
        return self.cursor - self._batch_start >= self._cap

    @property
    def decided(self) -> bool:
        """True once the batch is full, the cap is reached or the data has run out."""
        return self.full or self.at_cap or self.cursor >= self._end

    def launch(self, batches_ahead: int = 0) -> range:
        """Return the draws to start now, for this batch and for `batches_ahead` later ones."""
        batches = 1 + batches_ahead
        passed_ahead_of_cursor = sum(self._finished.values())
        needed = self._quota * batches - self.kept - passed_ahead_of_cursor
        allowed = min(self._batch_start + self._cap * batches, self._end) - self._next_to_launch
        count = int(min(self._target_running(needed) - len(self.running), allowed)) if needed > 0 else 0
        draws = range(self._next_to_launch, self._next_to_launch + max(count, 0))
        self._next_to_launch = draws.stop
        self.running.update(draws)
        return draws

    def record(self, draw: int, passed: bool) -> None:
        """Note that a draw has finished, and whether its group passed the filter."""
        self.running.remove(draw)
        self._finished[draw] = passed
        if passed:
            self._passed += 1
        self._seen += 1
        self._finished_this_batch += 1

    def redo(self, draw: int) -> None:
        """Mark a finished draw as running again."""
        del self._finished[draw]
        self.running.add(draw)

    def advance(self) -> Iterator[int]:
        """Move the cursor over the finished draws that it can reach, and yield them."""
        while not self.decided and self.cursor in self._finished:
            passed = self._finished.pop(self.cursor)
            if passed:
                self.kept += 1
            self.cursor += 1
            yield self.cursor - 1

    def surplus(self) -> set[int]:
        """Return the running draws that can no longer be in this batch, and stop tracking them."""
        passing = sorted(draw for draw, passed in self._finished.items() if passed)
        needed = self._quota - self.kept
        if not self.decided and len(passing) < needed:
            return set()
        # The batch ends at this draw, or earlier if a running draw before it passes too.
        last = self.cursor - 1 if self.decided else passing[needed - 1]
        surplus = {draw for draw in self.running if draw > last}
        self.running -= surplus
        return surplus

    def next_batch(self, carry_over: bool) -> None:
        """Begin the next batch at the cursor. Without `carry_over`, the draws past it will be launched again."""
        self._batch_start = self.cursor
        self.kept = 0
        self._finished_this_batch = 0
        weight = min(0.5, self._quota / self._seen)  # older results count for less, since the policy is changing
        self._passed *= weight
        self._seen *= weight
        if not carry_over:
            self._next_to_launch = self.cursor
            self._finished.clear()
            self.running.clear()

    def _target_running(self, needed: int) -> int:
        """Return how many draws should be running so that `needed` more are likely to pass the filter.

        At the keep rate p, the number of draws that this takes is negative binomial, with mean m = needed / p and
        variance m (1 - p) / p. As p is estimated from n draws, that variance is multiplied by 1 + m / n.
        """
        limit = math.ceil(self._group_capacity * _OVERSUBSCRIPTION)
        if not self._filtering:
            return min(needed, limit)
        # Until this batch has results, the keep rate is that of older weights, so do not fill the queue on its basis.
        if self._finished_this_batch < self._group_capacity:
            limit = min(limit, max(math.ceil(self._group_capacity), needed))
        rate = max(self._passed / self._seen, _MIN_KEEP_RATE)
        expected = needed / rate
        whole_batch = self._quota / rate
        deviation = math.sqrt(expected * (1 - rate) / rate * (1 + expected / self._seen))
        has_ample_slots = self._group_capacity >= 3 * self._quota
        spare = min(_SIGMAS * deviation, whole_batch * (_SPARE_IF_AMPLE if has_ample_slots else _SPARE_IF_SCARCE))
        return min(max(round(expected + spare), needed), limit)
