"""The record that the prompt stream hands to rollout and reward."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Prompt:
    draw: int
    row: int
    """Index from 0 among all the rows of the files, before any split or subset."""
    token_ids: list[int] | None
    """None when the prompt was dropped as overlong; the draw keeps its number."""
    text: str
    """What the model sees, after templating."""
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    messages: list[dict[str, Any]] = field(default_factory=list)
    """The conversation before templating, for a reward model with a template of its own."""
