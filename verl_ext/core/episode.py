"""One attempt of the policy at a task, and the store through which it reaches the learners."""

from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Protocol

import numpy as np

Columns = dict[str, np.ndarray]


@dataclass
class Segment:
    """Tokens that the model read as one sequence. They are only ever appended to.

    >>> segment = Segment()
    >>> segment.add_observed([5, 6])
    >>> segment.add_sampled([7], log_probs=[-0.5], version=3)
    >>> segment.trained
    [False, False, True]
    """

    tokens: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    """For each token, whether the policy sampled it. The others are attended to and nothing else."""
    log_probs: list[float] = field(default_factory=list)
    """For each trained token."""
    versions: list[int] = field(default_factory=list)
    """For each trained token, the version of the weights that sampled it."""

    def add_observed(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.trained += [False] * len(tokens)

    def add_sampled(self, tokens: list[int], log_probs: list[float], version: int) -> None:
        self.tokens += tokens
        self.trained += [True] * len(tokens)
        self.log_probs += log_probs
        self.versions += [version] * len(tokens)

    def extend(self, other: "Segment") -> None:
        self.tokens += other.tokens
        self.trained += other.trained
        self.log_probs += other.log_probs
        self.versions += other.versions


@dataclass(eq=False)
class Turn:
    """One stretch of sampling, and what the policy read just before it.

    >>> first = Turn([5], seed=0, answer=Segment([7], [True], [-1.0], [0]))
    >>> Turn([6], seed=1, parent=first).context()
    ([5, 7, 6], (range(1, 2),))
    """

    observed: list[int]
    seed: int
    parent: "Turn | None" = None
    """The turn whose tokens come before `observed`."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    answer: Segment = field(default_factory=Segment)
    finish_reason: str = "stop"

    def context(self) -> tuple[list[int], tuple[range, ...]]:
        """All that comes before the answer, and the positions in it that earlier turns sampled."""
        earlier, tokens, sampled = [self], list[int](), []
        while parent := earlier[-1].parent:
            earlier.append(parent)
        for turn in reversed(earlier[1:]):
            tokens += turn.observed + turn.answer.tokens
            sampled.append(range(len(tokens) - len(turn.answer.tokens), len(tokens)))
        return tokens + self.observed, tuple(sampled)


@dataclass(frozen=True)
class Reward:
    """What an episode earned, or why that is unknown.

    >>> Reward(score=0.5, extras={"score": 1.0, "acc": True}).error is None
    True
    """

    score: float = 0.0
    """The weighted total, after overlong shaping."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Plain JSON values; `score` is the one before shaping."""
    error: str | None = None
    by_chance: bool = False
    """Whether a deadline or an outage caused the error, so that another run might not meet it."""
    timeouts: int = 0
    left_out: bool = False
    """Whether, because of the error, the episode counts neither in the loss nor in its group's baseline."""
    outage: bool = False
    """Whether the error was a service's, and so cannot be the answer's doing."""
    retry_after_s: float = 0.0
    """The pause that this service asked for."""
    at_limit: bool = False
    """Whether the error followed a turn that was refused at a limit. Untrained models often cause that."""
    penalty: float = 0.0
    """The part of the score that overlong shaping contributed."""


@dataclass(frozen=True)
class Activity:
    """What an agent did in an episode, for the metrics."""

    turns: int = 0
    """As verl counts them: the prompt, each generation and each round of replies to one."""
    calls: int = 0
    failures: dict[str, int] = field(default_factory=dict)
    """Of calls, by kind."""
    retries: int = 0
    seconds: float = 0.0
    """Spent waiting for tools, or for the episode function."""


@dataclass
class Episode:
    """All that happened in one attempt. A new segment starts only where the context was rewritten.

    >>> Episode([Segment([5, 7, 6, 8], [False, True, False, True], [-1.0, -2.0], [0, 0])]).sampled
    [7, 8]
    """

    segments: list[Segment] = field(default_factory=lambda: [Segment()])
    end: str = "stop"
    """Why it ended: `stop` by itself, `length` or `max_turns` at a limit, or `failed` in the user's code."""
    reward: Reward = field(default_factory=Reward)
    unscored: Any = None
    """What the reward is to be asked, while that waits for the siblings."""
    text: str = ""
    """What it said last, for people to read."""
    turns: list[Turn] = field(default_factory=list)
    activity: Activity | None = None
    """None for a single answer to a prompt."""
    shown: dict[str, Any] = field(default_factory=dict)
    """What else goes into its line in the dumps."""

    def add(self, turn: Turn) -> int:
        """Append a finished turn to the segment that it goes on from, or to a new one. Return that one's number."""
        context, _ = turn.context()
        fitting = (n for n, segment in enumerate(self.segments) if context[: len(segment.tokens)] == segment.tokens)
        if (number := next(fitting, len(self.segments))) == len(self.segments):
            self.segments.append(Segment())
        segment = self.segments[number]
        segment.add_observed(context[len(segment.tokens) :])
        segment.extend(turn.answer)
        self.turns.append(turn)
        return number

    @property
    def sampled(self) -> list[int]:
        return [token for segment in self.segments for token in compress(segment.tokens, segment.trained)]

    @property
    def versions(self) -> list[int]:
        return [version for segment in self.segments for version in segment.versions]

    def columns(self) -> Columns:
        """What a learner needs of it, with the segments one after another."""
        return {
            "tokens": np.concatenate([np.array(segment.tokens, np.int32) for segment in self.segments]),
            "trained": np.concatenate([np.array(segment.trained, bool) for segment in self.segments]),
            "rollout_log_probs": np.concatenate([np.array(segment.log_probs, np.float32) for segment in self.segments]),
        }


class EpisodeStore(Protocol):
    """Holds episodes' columns by key, from the rollout worker that made them until the learners are done."""

    async def put(self, episodes: dict[str, Columns]) -> None:
        """Columns are added to those that a key has."""

    async def get(self, keys: list[str], columns: list[str]) -> list[Columns]: ...

    async def clear(self, keys: list[str]) -> None:
        """Keys that are gone or were never written are passed over."""

    async def live_keys(self) -> int: ...
