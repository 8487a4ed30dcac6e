"""Drawing prompts less often while the filter keeps dropping their groups.

A batch is drawn under the history of all earlier ones, which is known when it begins at any fixed staleness.
"""

import base64
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from verl_ext.config.schema import Curriculum


@dataclass(frozen=True)
class Streaks:
    """For each row, how many of its groups in a row the filter has dropped."""

    settings: Curriculum
    counts: np.ndarray

    @classmethod
    def decode(cls, settings: Curriculum, text: str | None, rows: int) -> "Streaks":
        stored = zlib.decompress(base64.b64decode(text)) if text else bytes(rows)
        return cls(settings, np.frombuffer(stored, np.uint8))

    def encode(self) -> str:
        return base64.b64encode(zlib.compress(self.counts.tobytes())).decode()

    @property
    def resting(self) -> int:
        return int(np.count_nonzero(self.counts))

    def chance(self, row: int) -> float:
        return max(self.settings.decay ** int(self.counts[row]), self.settings.floor)

    def after(self, outcomes: Iterable[tuple[int, bool]]) -> "Streaks":
        """Each outcome is a row, and whether its group was kept."""
        counts = self.counts.copy()
        for row, is_kept in outcomes:
            counts[row] = 0 if is_kept else min(int(counts[row]) + 1, 255)
        return Streaks(self.settings, counts)
