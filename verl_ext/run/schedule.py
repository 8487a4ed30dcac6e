"""The schedule: which weights generate which batch. Version N is the weights after step N, and batches count from 1.

With staleness s, batch k waits for version k-1-s. Under `fixed_lag`, exactly that version generates it. Under `free`,
the engines load each version as it appears, and k-1-s is the oldest that a token may come from.

`partial` waits as `fixed_lag` does, with `partial_lag` in place of s. That version then samples on in all open draws.
"""

from dataclasses import dataclass

from verl_ext.config.settings import TrainerSettings


@dataclass(frozen=True)
class Schedule:
    """Answers the loop's questions about versions and the run's length. It holds no state."""

    settings: TrainerSettings
    total_steps: int | None

    @property
    def is_synchronous(self) -> bool:
        """Whether generation and training alternate, so that the engines are idle during an update."""
        return not self.settings.lag

    @property
    def engines_follow_the_learner(self) -> bool:
        """Whether the engines load each new version as soon as it is published."""
        return self.settings.has_free_schedule or not self.settings.lag

    def is_over(self, step: int) -> bool:
        return self.total_steps is not None and step >= self.total_steps

    def version_for(self, batch: int) -> int:
        """Return the version that this batch waits for."""
        return max(batch - 1 - self.settings.lag, 0)

    def versions_to_save(self, published: list[int]) -> list[int]:
        """Return the earlier versions that a checkpoint must hold besides the current weights."""
        return [] if self.settings.has_free_schedule else published[:-1]

    def batches_ahead(self, batch: int, newest_version: int) -> int:
        """Return how many batches beyond this one the engines may already work on."""
        if not self.settings.has_free_schedule:
            return 0
        last_batch = newest_version + 1 + self.settings.max_staleness
        if self.total_steps:
            last_batch = min(last_batch, self.total_steps)
        return last_batch - batch
