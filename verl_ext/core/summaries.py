"""The small records that the driver gets from the workers. Tokens stay in the episode store."""

from dataclasses import dataclass, field
from typing import Any

from verl_ext.core.episode import Activity, Reward
from verl_ext.core.model_input import ItemSpan


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What the driver knows of one episode."""

    key: str
    draw: int
    sibling: int = 0
    reward: Reward
    """With the extras that are numbers."""
    prompt_length: int
    response_length: int
    """Tokens that the policy sampled."""
    segment_lengths: tuple[int, ...]
    segment_items: tuple[tuple[ItemSpan, ...], ...] = ()
    """For each segment, where its images or other items lie. It is empty for an episode that is all text."""
    truncated: bool = False
    token_checksum: int = 0
    versions: tuple[int, int] = (0, 0)
    """The oldest and the newest weights that wrote it."""
    end: str = "stop"
    activity: Activity | None = None
    baseline: float = 0.0
    """The score of the greedy answer to its prompt, if one was asked for."""
    teacher: str = ""
    """The key of its row's teacher, if there are several."""

    @property
    def turns(self) -> int:
        return self.activity.turns if self.activity else 2


@dataclass(frozen=True, kw_only=True)
class Group:
    """The episodes of one draw; none if its prompt was dropped."""

    draw: int
    row_index: int
    data_source: str
    prompt_checksum: int = 0
    episodes: tuple[Summary, ...] = ()
    transcripts: list[dict[str, Any]] = field(default_factory=list)
    """Each episode's line in the dumps, if that was asked for."""
    record: str | None = None
    """All that came from outside the policy, if the run keeps that."""

    @property
    def counted(self) -> list[Summary]:
        """The episodes that are not left out. Only they are in the store."""
        return [episode for episode in self.episodes if not episode.reward.left_out]

    @property
    def keys(self) -> list[str]:
        return [episode.key for episode in self.episodes]

    @property
    def tokens(self) -> int:
        return sum(episode.response_length for episode in self.episodes)


@dataclass(frozen=True)
class Aborted:
    """What comes back in place of a group that was given up."""

    tokens: int


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """How a rollout worker is to play one draw."""

    ticket: int
    """Each attempt at a draw has its own, so a late write can never pass for another attempt's."""
    validation: bool = False
    transcribe: bool = False

    def keys(self, group_size: int) -> list[str]:
        return [f"{self.ticket}/{sibling}" for sibling in range(group_size)]


@dataclass(frozen=True)
class Update:
    """What the learners report of one step."""

    metrics: dict[str, float]
    advantages: dict[str, float]
    """By key, each averaged over its tokens."""
    kl_coefficient: float
    """For the next step."""
    fingerprint: str
