"""Watching a model's routers during a pass, and making them choose the experts that were recorded for it.

Each family turns a router's scores into the experts' weights in its own way, but all choose the experts by `topk`. So
replay only replaces the result of that call, and the family's own code does the rest, gradient included.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from verl_ext.core.errors import UserError
from verl_ext.core.shape import ExpertShape
from verl_ext.kernels.prefix_tree import TokenSequence
from verl_ext.kernels.transfers import to_device
from verl_ext.learner.layouts import Layout
from verl_ext.learner.sequence_split import SequenceSplit
from verl_ext.models.layers import routers_of

_FREE = -1
"""In place of an expert's number, this lets the router choose."""


class Routing:
    """The routing of one forward pass. With sequence parallelism, its two methods are collectives."""

    def __init__(self, layout: Layout, split: SequenceSplit | None, shape: ExpertShape, replayed: Tensor) -> None:
        self._layout, self._split, self._shape = layout, split, shape
        self.replayed = replayed
        """The experts to use, as [this rank's positions, layers, top_k]."""
        self.choices: list[Tensor] = []
        """For each layer, the experts that were used."""
        self.logits: list[Tensor] = []
        self.is_complete = False

    def experts(self) -> list[np.ndarray]:
        """Return each sequence's experts, as [inputs, layers, top_k]."""
        choices = torch.stack(self.choices, 1)
        if self._split:
            choices = self._split.all_gather(choices.flatten(1)[None]).view(-1, *choices.shape[1:])
        by_position = choices.cpu().numpy().astype(self._shape.id_dtype)
        return [by_position[path] for path in self._layout.paths]

    def probabilities(self, weights: Sequence[np.ndarray]) -> Tensor:
        """Return the routers' probability of each expert, averaged over the layers and summed over the positions.

        `weights` has, for each sequence, the weight of each input in that sum.
        """
        layout = self._layout
        by_position = np.bincount(np.concatenate(layout.paths), np.concatenate(weights), layout.size)
        local = to_device(by_position[layout.local].astype(np.float32), self.replayed.device)
        total = torch.stack([local @ logits.float().softmax(-1) for logits in self.logits]).mean(0)
        return self._split.all_reduce(total) if self._split else total


class Routers:
    """Takes over a model's routers. Each forward pass lies between `begin` and `end`."""

    _routing: Routing
    """That of the latest pass. The backward pass reads it too, when it recomputes a layer."""

    def __init__(self, model: Any, shape: ExpertShape, device: torch.device, keeps_logits: bool) -> None:
        self._family, self._shape, self._device = model.config.model_type, shape, device
        self._keeps_logits = keeps_logits
        for number, router in enumerate(routers_of(model)):
            router.forward = partial(self._route, number, router.forward)

    def begin(self, layout: Layout, split: SequenceSplit | None, replayed: Sequence[TokenSequence]) -> None:
        """Prepare a pass. `replayed` holds its sequences, or none if the routers are to choose for themselves."""
        experts = np.full((layout.size, self._shape.layers, self._shape.per_token), _FREE, np.int32)
        for sequence, path in zip(replayed, layout.paths, strict=False):
            if sequence.routed_experts is not None:
                experts[path] = sequence.routed_experts
        self._routing = Routing(layout, split, self._shape, to_device(experts[layout.local], self._device))

    def end(self) -> Routing:
        if len(self._routing.choices) != self._shape.layers:
            raise UserError(
                f"The routers of {self._family} do not each choose their experts by one top-k. Unset "
                "actor_rollout_ref.actor.router_replay.mode and router_aux_loss_coef."
            )
        self._routing.is_complete = True
        return self._routing

    def _route(self, number: int, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        routing = self._routing
        with _ReplayedTopK(routing.replayed[:, number], self._shape.count) as top_k:
            outputs = forward(*arguments, **named)
        if top_k.choices is not None and not routing.is_complete:
            routing.choices.append(top_k.choices.int())
            if self._keeps_logits:
                routing.logits.append(outputs[0].flatten(0, -2))
        return outputs


class _ReplayedTopK(TorchFunctionMode):
    """Makes the `topk` that chooses among all experts return the `replayed` ones, [positions, top_k]."""

    def __init__(self, replayed: Tensor, experts: int) -> None:
        super().__init__()
        self._replayed, self._experts = replayed, experts
        self._before_masking: dict[Tensor, Tensor] = {}
        self.choices: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function.__name__ == "masked_fill":
            self._before_masking[result] = args[0]
        elif function.__name__ == "topk" and self._chooses_experts(args[0], result.indices):
            replayed = self._replayed.view_as(result.indices)
            choices = torch.where(replayed == _FREE, result.indices, replayed)
            self.choices = choices.view_as(self._replayed)
            # A router that first picks groups masks the other experts, of which a replayed one may now be.
            scores = self._before_masking.get(args[0], args[0])
            return torch.return_types.topk((scores.gather(-1, choices), choices))
        return result

    def _chooses_experts(self, scores: Tensor, chosen: Tensor) -> bool:
        """Tell the choice of experts from that of their groups."""
        return scores.shape[-1] == self._experts and chosen.numel() == self._replayed.numel()
