"""Recording the experts that each token goes to, for the learner to replay."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verl_ext.core.shape import ExpertShape
from verl_ext.models.layers import expert_choices, experts_of


class RoutingRecorder:
    """Watches a model's experts layers."""

    def __init__(self, model: nn.Module, shape: ExpertShape) -> None:
        self._shape = shape
        self._choices: list[Tensor] = []
        for layer in experts_of(model).values():
            layer.register_forward_pre_hook(self._record, with_kwargs=True)

    def empty(self, positions: int) -> np.ndarray:
        """Return room for the routing of so many positions, as [positions, layers, top_k]."""
        return np.empty((positions, self._shape.layers, self._shape.per_token), self._shape.id_dtype)

    def take(self) -> np.ndarray:
        """Return the routing of the rows of the forward pass that has just run, as [rows, layers, top_k]."""
        choices, self._choices = self._choices, []
        return torch.stack(choices, 1).cpu().numpy()

    def _record(self, layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        self._choices.append(expert_choices(arguments, named))
