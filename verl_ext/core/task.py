"""What the policy is asked to do."""

from dataclasses import dataclass, field
from typing import Any

from verl_ext.core.images import Image
from verl_ext.core.model_input import ItemSpan, ModelInput


@dataclass(frozen=True)
class Task:
    """One draw from the data: a row, made ready for an environment and a reward.

    >>> Task(draw=0, row_index=7, token_ids=[5, 6], text="2+2?", data_source="sums", ground_truth="4").draw
    0
    """

    draw: int
    row_index: int
    """The row's number among all the rows of the files, from 0, before any split or subset."""
    token_ids: list[int] | None
    """The prompt's tokens. It is None if the prompt was dropped as overlong; the draw then keeps its number."""
    text: str
    """The prompt's text, after the chat template, with a mark for each image."""
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)
    """The conversation before templating. If it ends with an assistant's turn, the model continues that turn."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas that the chat template was given."""
    row: dict[str, Any] = field(default_factory=dict)
    """All of the row's columns, after the transform."""
    uses_agent: bool = False
    """True if the task is a multi-turn episode, led by tools, an environment class or an episode function.

    False if the policy gives one answer to the prompt. A run with an agent may have rows of both kinds.
    """
    plain_prompt: str | None = None
    """The prompt, if the row has it as text and not as messages."""
    record: str | None = None
    """In a replay, this draw's line in the episode record."""
    recorded_images: dict[str, Image] = field(default_factory=dict)
    """By digest, the images that this line names, other than the prompt's."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    """The chat template's variables: the run's, overridden by the row's `chat_template_kwargs`."""
    images: dict[str, Image] = field(default_factory=dict)
    """By digest, the images that the marks in `messages` and `text` stand for."""
    image_spans: tuple[ItemSpan, ...] = ()
    """Where they lie in `token_ids`."""

    @property
    def model_input(self) -> ModelInput:
        """The prompt as the model reads it. It is empty if the prompt was dropped."""
        return ModelInput.of(self.token_ids, self.image_spans, self.images) if self.token_ids else ModelInput()

    @property
    def where(self) -> str:
        """A description of the task for error messages."""
        return f"row {self.row_index} (draw {self.draw}, source {self.data_source}, truth {self.ground_truth!r:.80})"

    def column(self, name: str) -> str:
        """Return a column of the row, or a field of its `extra_info`, as text. A missing one is empty."""
        value = self.data_source if name == "data_source" else self.row.get(name, self.extra_info.get(name))
        return "" if value is None else str(value)
