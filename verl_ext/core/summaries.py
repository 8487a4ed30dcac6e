"""The small records that the driver gets from the workers. Tokens stay in the episode store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from verl_ext.core.episode import Activity, Reward
from verl_ext.core.model_input import ItemSpan


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What the driver knows of one episode: its key in the store, its reward and its lengths."""

    key: str
    draw: int
    sibling: int = 0
    reward: Reward
    """The reward, with only its numeric extras and its prediction."""
    prompt_length: int
    response_length: int
    """The number of tokens that the policy sampled."""
    segment_lengths: tuple[int, ...]
    segment_items: tuple[tuple[ItemSpan, ...], ...] = ()
    """For each segment, where its images or other items lie. It is empty for an episode that is all text."""
    images_key: str | None = None
    """The key under which the store has its group's images, if the episode has any."""
    truncated: bool = False
    token_checksum: int = 0
    versions: tuple[int, int] = (0, 0)
    """The oldest and the newest version of the weights that sampled it."""
    end: str = "stop"
    activity: Activity | None = None
    baseline: float = 0.0
    """The score of the greedy answer to its prompt, if one was asked for."""
    teacher: str = ""
    """Which teacher its row is distilled from, if there are several teachers."""

    @property
    def turns(self) -> int:
        return self.activity.turns if self.activity else 2  # the prompt and the answer, as verl counts


def keys_of(episodes: Sequence[Summary]) -> list[str]:
    """Return the keys that these episodes and their images have in the store."""
    of_images = dict.fromkeys(episode.images_key for episode in episodes)
    return [*(episode.key for episode in episodes), *filter(None, of_images)]


@dataclass(frozen=True, kw_only=True)
class Group:
    """The episodes of one draw. It has none if the prompt was dropped."""

    draw: int
    row_index: int
    data_source: str
    prompt_checksum: int = 0
    episodes: tuple[Summary, ...] = ()
    transcripts: list[dict[str, Any]] = field(default_factory=list)
    """Each episode's line in the dumps, if the driver asked for them."""
    record: str | None = None
    """The group's line in the episode record, if `trainer.record_episodes` is on."""
    recorded_images: dict[str, bytes] = field(default_factory=dict)
    """By digest, the files of the images that this line names, other than the prompt's."""
    thumbnails: dict[str, bytes] = field(default_factory=dict)
    """By digest, a thumbnail of each image in `transcripts`."""
    unused_tokens: int = 0
    """Under partial rollouts, the tokens of turns that an episode did not ask for when it was run again."""

    @property
    def included_episodes(self) -> list[Summary]:
        """The episodes that are not left out. Only they are in the store."""
        return [episode for episode in self.episodes if not episode.reward.left_out]

    @property
    def keys(self) -> list[str]:
        return keys_of(self.episodes)

    @property
    def tokens(self) -> int:
        return sum(episode.response_length for episode in self.episodes)


@dataclass(frozen=True)
class Aborted:
    """What a rollout worker returns in place of a group that the driver cancelled."""

    tokens: int
    """The number of tokens that had been sampled in vain."""


@dataclass(frozen=True)
class Unfinished:
    """What a rollout worker returns in place of a group that needs another round."""

    episodes: int
    """About how many of its episodes are still open. That only serves to balance the replicas."""


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """The driver's instructions for one rollout of a draw.

    A draw is attempted again after a cancellation or a crash.
    """

    ticket: int
    """A number that no other attempt has. Store keys include it, so a late write cannot replace newer data."""
    validation: bool = False
    transcribe: bool = False
    """Whether to return the episodes' text for the dumps."""

    def keys(self, group_size: int) -> list[str]:
        return [f"{self.ticket}/{sibling}" for sibling in range(group_size)]

    @property
    def images_key(self) -> str:
        return f"{self.ticket}/images"

    def answers_key(self, rounds: int) -> str:
        """Return the key of a partial rollout's answers, as they are after so many rounds."""
        return f"{self.ticket}/answers/{rounds}"


@dataclass(frozen=True)
class Update:
    """What the learners report of one step."""

    metrics: dict[str, float]
    advantages: dict[str, float]
    """Each episode's mean advantage, by its key."""
    kl_coefficient: float
    """The coefficient of KL in the reward for the next step."""
    fingerprint: str
    """A hash of the policy's weights after the step."""
