"""The small records that pass between the driver and the workers. Tokens and text stay in TransferQueue."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Tag:
    """What the driver knows of one answer."""

    key: str
    draw: int
    score: float
    extras: dict[str, Any] = field(default_factory=dict)
    prompt_length: int
    response_length: int
    truncated: bool = False
    token_checksum: int = 0
    versions: tuple[int, int] = (0, 0)
    """The oldest and the newest weights that wrote it."""
    error: str | None = None
    """Why scoring failed. The score is then that of its worst sibling."""
    timed_out: bool = False
    timeouts: int = 0


@dataclass(frozen=True, kw_only=True)
class Group:
    """The answers to one draw; none if its prompt was dropped."""

    draw: int
    row: int
    data_source: str
    prompt_checksum: int = 0
    tags: tuple[Tag, ...] = ()
    question: str | None = None
    """In validation, the same for rows that are copies of each other."""

    @property
    def keys(self) -> list[str]:
        return [tag.key for tag in self.tags]

    @property
    def tokens(self) -> int:
        return sum(tag.response_length for tag in self.tags)


def answer_keys(ticket: int, count: int) -> list[str]:
    """Each attempt at a draw has its own ticket, so a late write can never pass for another attempt's."""
    return [f"{ticket}/{sibling}" for sibling in range(count)]


@dataclass(frozen=True)
class Update:
    metrics: dict[str, float]
    kl_coefficient: float
    """For the next step."""
    fingerprint: str


@dataclass(frozen=True)
class RunResult:
    run_dir: Path
    steps: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    """The last line of `metrics.jsonl`."""
    model_dir: Path | None = None
    """The final model, for `from_pretrained`."""
