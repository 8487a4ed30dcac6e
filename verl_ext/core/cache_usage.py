"""How full an engine's KV cache has been."""

from dataclasses import dataclass


@dataclass
class CacheUsage:
    """The peak use of an engine's KV cache, and the preemptions that a full one caused, for the metrics."""

    peak_share: float = 0.0
    preemptions: int = 0
    """How often a running answer lost its cache slots, and so had to be computed again."""

    def observe(self, share: float, preemptions: int) -> None:
        self.peak_share = max(self.peak_share, share)
        self.preemptions += preemptions

    def take(self) -> "CacheUsage":
        """Return what was observed since the last call."""
        taken = CacheUsage(self.peak_share, self.preemptions)
        self.peak_share, self.preemptions = 0.0, 0
        return taken
