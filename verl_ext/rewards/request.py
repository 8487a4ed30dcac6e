"""What a reward is asked to score."""

from dataclasses import dataclass, field
from typing import Any

from verl_ext.compat.trl.environments import EnvironmentCopy
from verl_ext.core.content import images_of, without_marks
from verl_ext.core.images import Image, Images
from verl_ext.core.task import Task
from verl_ext.data.chat_template import Message, with_reply


@dataclass(frozen=True, kw_only=True)
class RewardRequest:
    """One answer or episode to score, with all that a reward function may ask to know about it."""

    task: Task
    response: str
    """The text of the model's last turn. It never holds a tool's result."""
    seed: int
    whole_response: str | None = None
    """All that followed the prompt in an episode of several turns, tools' results included. None after one turn."""
    raw_last_turn: str | None = None
    """The last turn with its special tokens, which may include `<think>`."""
    before_last_turn: str | None = None
    """The text just before the last turn, which may have opened a thinking block. None means the task's prompt."""
    raw_response: str = ""
    """All that the policy sampled, with its special tokens."""
    response_ids: list[int] = field(default_factory=list)
    finish_reason: str = "stop"
    step: int = 0
    conversation: list[Message] | None = None
    """All the messages of an agent's episode. None means the task's messages, followed by the response."""
    conversation_images: Images = field(default_factory=dict)
    """The images that the marks in `conversation` stand for."""
    model_score: float = 0.0
    """The reward model's score, if there is one."""
    environment_extras: dict[str, Any] | None = None
    """What the episode's environment reported. Its `score` is added to the reward."""
    environment: EnvironmentCopy | None = None
    """The episode's environment object, if a reward asks for TRL's `environments`."""
    tool_lists: dict[str, list[Any]] = field(default_factory=dict)
    """The results that tools returned as lists, by the call's id. TRL's `completions` hold them, not their text."""
    logged: dict[str, Any] = field(default_factory=dict)
    """What the reward has said of this answer through TRL's `log_metric` and `log_extra`. It joins the extras."""
    program_timed_out: bool = False
    """True if a program that the episode ran in the sandbox was stopped at its time limit."""
    is_trial: bool = False
    """True for the made-up answer that is scored before a run starts. The files read for it are recorded."""

    @property
    def messages(self) -> list[Message]:
        return self.conversation or with_reply(self.task.messages, {"role": "assistant", "content": self.response})

    @property
    def images(self) -> Images:
        """By digest, the images of the prompt and of the conversation."""
        return {**self.task.images, **self.conversation_images}

    @property
    def images_in_order(self) -> list[Image]:
        """The prompt's images, followed by those that the episode added."""
        of_prompt, added = images_of(self.task.messages, self.images), images_of(self.messages, self.images)
        for image in of_prompt:
            if image in added:
                added.remove(image)
        return of_prompt + added

    @property
    def text_messages(self) -> list[Message]:
        """The messages for a model that reads only text."""
        images = self.images
        return [
            message | {"content": without_marks(message["content"], images, "[image]")}
            if images_of([message], images)
            else message
            for message in self.messages
        ]
