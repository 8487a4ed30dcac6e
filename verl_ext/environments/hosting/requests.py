"""The requests that a rollout worker sends to an episode's process, and their replies."""

from dataclasses import dataclass, field
from typing import Any

from verl_ext.environments.hosting.chat import AgentTask, Message


@dataclass(frozen=True)
class Reset:
    """Create the environment and reset it. The reply is the text that it adds to the prompt, or None."""

    row: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CallTool:
    """Call a tool. The reply is a `ToolResult`."""

    name: str
    arguments: dict[str, Any]
    seed: int
    messages: list[Message]
    """The conversation so far. Only verl's tool classes get it, and `tools_kwargs`."""
    tools_kwargs: dict[str, Any]


@dataclass(frozen=True)
class ToolResult:
    """What a tool call gave: the text that the model reads, and a reward and metrics for the reward function."""

    text: str
    reward: float = 0.0
    metrics: dict[str, Any] = field(default_factory=dict)
    mistake: str | None = None
    """If the text is an error message, its kind, such as `wrong_arguments`."""


@dataclass(frozen=True)
class Conclude:
    """End the episode, and ask the environment for its score. The reply is a `Conclusion`."""


@dataclass(frozen=True)
class RunFunction:
    """Run the episode function. The reply is a `Conclusion`."""

    task: AgentTask
    base_url: str
    api_key: str


@dataclass(frozen=True)
class Conclusion:
    """What the user's code has to say about a finished episode."""

    extras: dict[str, Any] | None = None
    """The score and any further values, if the user's code gave a score."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Entries to add to the reward's `extra_info`."""
    messages: list[Message] | None = None
    """The final `chat.messages` of an episode function."""
