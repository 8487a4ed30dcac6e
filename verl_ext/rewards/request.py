"""What a reward is asked to score."""

from dataclasses import dataclass, field
from typing import Any

from verl_ext.core.task import Task
from verl_ext.data.chat_template import Message, with_reply


@dataclass(frozen=True, kw_only=True)
class RewardRequest:
    task: Task
    response: str
    """The last turn, and so never a tool's text."""
    seed: int
    raw_last_turn: str | None = None
    """That turn with its special tokens, which may include `<think>`."""
    before_last_turn: str | None = None
    """The text that the model read just before it, which may have opened its thinking. None for the prompt."""
    raw_response: str = ""
    """All that the policy sampled, with its special tokens."""
    response_ids: list[int] = field(default_factory=list)
    finish_reason: str = "stop"
    step: int = 0
    conversation: list[Message] | None = None
    """None for the task's messages and the response."""
    model_score: float = 0.0
    """What the reward model gave it."""
    environment_extras: dict[str, Any] | None = None
    """With the score that its environment adds."""
    is_trial: bool = False
    """Whether it is the made-up answer before a run. The files that the reward reads for it are noted."""

    @property
    def messages(self) -> list[Message]:
        return self.conversation or with_reply(self.task.messages, {"role": "assistant", "content": self.response})
