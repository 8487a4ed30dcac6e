"""The curriculum, which draws a prompt less often while the filter keeps dropping its groups.

A batch is drawn with the drop counts of all earlier batches. At any fixed staleness these are known when the batch
begins, so the run stays reproducible.
"""

import base64
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from verl_ext.config.schema import Curriculum


@dataclass(frozen=True)
class DropCounts:
    """The drop count of each row: how many of its groups the filter has dropped since it last kept one."""

    settings: Curriculum
    counts: np.ndarray
    """One uint8 for each row, so a count stops at 255."""

    @classmethod
    def decode(cls, settings: Curriculum, text: str | None, rows: int) -> "DropCounts":
        """Restore the counts that `encode` wrote into a checkpoint, or without `text` start all at zero."""
        stored = zlib.decompress(base64.b64decode(text)) if text else bytes(rows)
        return cls(settings, np.frombuffer(stored, np.uint8))

    def encode(self) -> str:
        return base64.b64encode(zlib.compress(self.counts.tobytes())).decode()

    @property
    def downweighted_rows(self) -> int:
        """The number of rows whose chance is reduced."""
        return int(np.count_nonzero(self.counts))

    def chance(self, row: int) -> float:
        """Return the probability that a row is accepted when a draw falls on it: max(decay ** count, floor)."""
        return max(self.settings.decay ** int(self.counts[row]), self.settings.floor)

    def after(self, outcomes: Iterable[tuple[int, bool]]) -> "DropCounts":
        """Return the counts after a batch. Each outcome is a row's number, and whether its group was kept."""
        counts = self.counts.copy()
        for row, is_kept in outcomes:
            counts[row] = 0 if is_kept else min(int(counts[row]) + 1, 255)
        return DropCounts(self.settings, counts)
