"""How far a run has come."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Progress:
    """The training loop's position. With the weights and the optimizer, it is all that a resume needs.

    >>> Progress(kl_coefficient=0.001).step
    0
    """

    kl_coefficient: float
    step: int = 0
    cursor: int = 0
    """The first draw that no step has examined."""
    validated_step: int | None = None
    inexact: str | None = None
    """Why the run is no longer reproducible from its config alone, if that has happened."""
    best: dict[str, Any] = field(default_factory=dict)
    """The `metric`, `step` and `value` of the best validation."""
    drop_counts: str | None = field(default=None, repr=False)
    """The curriculum's record of how often each row was dropped in succession, serialised."""
