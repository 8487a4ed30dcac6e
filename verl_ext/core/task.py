"""What the policy is asked to do."""

from dataclasses import dataclass, field
from typing import Any

from verl_ext.core.model_input import ModelInput


@dataclass(frozen=True)
class Task:
    """One draw from the data: a row, made ready for an environment and a reward.

    >>> Task(draw=0, row_index=7, token_ids=[5, 6], text="2+2?", data_source="sums", ground_truth="4").draw
    0
    """

    draw: int
    row_index: int
    """From 0 among all the rows of the files, before any split or subset."""
    token_ids: list[int] | None
    """None when the prompt was dropped as overlong; the draw keeps its number."""
    text: str
    """What the model sees, after templating."""
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)
    """The conversation before templating. If the assistant's turn ends it, the model goes on with that turn."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas that the chat template was given."""
    row: dict[str, Any] = field(default_factory=dict)
    """All its columns, after the transform."""
    is_played: bool = False
    """By an agent, and not as a single answer."""
    plain_prompt: str | None = None
    """The prompt, if the row has it as text and not as messages."""
    record: str | None = None
    """In a replay, what came from outside the policy when this draw was first played."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    """For the chat template: the row's `chat_template_kwargs` over the run's."""

    @property
    def model_input(self) -> ModelInput:
        """The prompt as the model reads it. It is empty if the prompt was dropped."""
        return ModelInput(self.token_ids or [])

    @property
    def where(self) -> str:
        return f"row {self.row_index} (draw {self.draw}, source {self.data_source}, truth {self.ground_truth!r:.80})"

    def column(self, name: str) -> str:
        value = self.data_source if name == "data_source" else self.row.get(name, self.extra_info.get(name))
        return "" if value is None else str(value)
