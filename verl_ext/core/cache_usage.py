"""How full an engine's cache was."""

from dataclasses import dataclass


@dataclass
class CacheUsage:
    peak_share: float = 0.0
    preemptions: int = 0
    """Answers that were put back for lack of room, to be computed again."""

    def observe(self, share: float, preemptions: int) -> None:
        self.peak_share, self.preemptions = max(self.peak_share, share), self.preemptions + preemptions

    def take(self) -> "CacheUsage":
        """Return what was observed since the last call."""
        taken, self.peak_share, self.preemptions = CacheUsage(self.peak_share, self.preemptions), 0.0, 0
        return taken
