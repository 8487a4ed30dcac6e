"""What a rollout worker asks of an episode's process, and what it gets back."""

from dataclasses import dataclass, field
from typing import Any

from verl_ext.environments.hosting.chat import AgentTask, Message


@dataclass(frozen=True)
class Reset:
    """Make the environment. The answer is the text that it adds to the prompt, or None."""

    row: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Use:
    """Call a tool. The answer is a `Result`."""

    name: str
    arguments: dict[str, Any]
    seed: int
    messages: list[Message]
    """For verl's classes only."""
    tools_kwargs: dict[str, Any]


@dataclass(frozen=True)
class Result:
    text: str
    reward: float = 0.0
    metrics: dict[str, Any] = field(default_factory=dict)
    mistake: str | None = None
    """Its kind, if the text tells the model of one."""


@dataclass(frozen=True)
class Conclude:
    """The episode is over. The answer is a `Conclusion`."""


@dataclass(frozen=True)
class Play:
    """Run the episode function. The answer is a `Conclusion`."""

    task: AgentTask
    base_url: str
    api_key: str


@dataclass(frozen=True)
class Conclusion:
    extras: dict[str, Any] | None = None
    """With the score, if the user's code gave one."""
    facts: dict[str, Any] = field(default_factory=dict)
    """For the reward's `extra_info`."""
    messages: list[Message] | None = None
