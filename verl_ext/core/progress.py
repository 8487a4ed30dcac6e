"""How far a run has come."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Progress:
    """Only the training loop replaces it. With the weights and the optimizer, it is all that a resume needs.

    >>> Progress(kl_coefficient=0.001).step
    0
    """

    kl_coefficient: float
    step: int = 0
    cursor: int = 0
    """The next draw."""
    validated_step: int | None = None
    inexact: str | None = None
    """Why the run no longer follows from its config alone."""
    best: dict[str, Any] = field(default_factory=dict)
    """The `metric`, `step` and `value` of the best validation."""
    streaks: str | None = field(default=None, repr=False)
    """The curriculum's history."""
