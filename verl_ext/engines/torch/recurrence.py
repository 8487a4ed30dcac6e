"""Recurrent and convolutional layers in the paged engine. They run transformers' own code, on states that we keep.

To be batch-invariant, a sequence goes through such a layer (a *mixer*) in *pieces* that depend on that sequence alone.
A run of prompt tokens, without its last token, is one piece, and runs in a call of its own. Every other token is a
piece of one, a *step*, and the steps of all sequences run in one batch. The state after a piece is kept under the
piece's last node in the prefix cache, so siblings share it.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import Cache, LinearAttentionLayer

from verl_ext.engines.torch.invariant_operations import opaque
from verl_ext.engines.torch.prefix_cache import Node
from verl_ext.engines.torch.sequence import Sequence
from verl_ext.kernels.threads import threads
from verl_ext.models.layers import cache_argument, mixers_of

LayerState = dict[tuple[str, int], Tensor]
"""One sequence's state in one layer.

A key is the method of transformers' cache that sets the tensor, and its index, as in `("update_conv_state", 0)`.
"""
State = dict[nn.Module, LayerState]
"""One sequence's state in every mixer."""


@dataclass(frozen=True)
class _Piece:
    """Consecutive tokens of one sequence that go through a recurrent layer in one call."""

    nodes: list[Node]
    before: Node | None
    """The node whose state the piece starts from, or None at the start of a sequence."""
    depth: int
    """How many pieces of this pass must run first."""

    @property
    def is_step(self) -> bool:
        return len(self.nodes) == 1 and self.before is not None


class Recurrence:
    """Takes over the `forward` of a model's recurrent layers, and keeps each sequence's state between passes."""

    def __init__(self, model: Any, max_kept: int, deterministic: bool) -> None:
        self._max_kept, self._deterministic = max_kept, deterministic
        self._states_per_layer = getattr(model.config.get_text_config(), "number_of_conv_states", 1)
        self._state_bytes = 0
        """The size of one sequence's state. It is known after the first pass."""
        for mixer in mixers_of(model).values():
            mixer.forward = partial(self._forward, mixer, mixer.forward)
        self.reset()

    def fit_into(self, budget_bytes: int) -> int:
        """Limit the kept states to the memory budget, and return how many sequences may run at once.

        Each sequence needs three states: before a pass, after it, and one kept for reuse.
        """
        self._max_kept = max(1, min(self._max_kept, budget_bytes // (3 * self._state_bytes)))
        return self._max_kept

    def reset(self) -> None:
        self._latest: dict[Node, State] = {}
        """The state at the last node of each sequence in the previous pass."""
        self._kept: OrderedDict[Node, State] = OrderedDict()
        """States that are kept for later siblings, and for an episode's next turn."""
        self._start_states: dict[Node, State] = {}
        """The states from which the planned pass resumes its sequences."""

    def plan(self, sequences: list[Sequence]) -> list[int]:
        """Cut the next pass into pieces. Return, for each sequence, the first position that it must compute."""
        self._start_states = {}
        self._pieces: dict[Node, _Piece] = {}
        """The pass's pieces by their last node, so a piece that sequences share runs once."""
        self._prompt_ends: list[Node] = []
        """The node before each prompt's last token. Its state is kept, for siblings that start later."""
        starts = list(map(self._resume, sequences))
        for sequence, start in zip(sequences, starts, strict=True):
            self._cut(sequence, start)
        for node, state in self._latest.items():
            if node.reusable and node not in self._start_states:  # its sequence has ended
                self._keep(node, state)
        self._latest = {sequence.path[-1]: {} for sequence in sequences}
        self._end_states: dict[Node, State] = self._latest | {
            node: {} for node in self._prompt_ends if node not in self._latest
        }
        """The states that must outlast the pass. They start empty, and each mixer fills in its part."""
        return starts

    def run(self, rows: dict[Node, int], forward: Callable[[], Tensor]) -> Tensor:
        """Run the planned pass. `rows` gives each node's row in it."""
        self._rows = rows
        hidden = forward()
        for node in self._prompt_ends:
            self._keep(node, self._end_states[node])
        state = next(iter(self._latest.values()))
        self._state_bytes = sum(tensor.nbytes for layer_state in state.values() for tensor in layer_state.values())
        self._start_states, self._end_states = {}, {}
        return hidden

    def _resume(self, sequence: Sequence) -> int:
        """Find the sequence's latest known state, and return the position after it."""
        for position in reversed(range(len(sequence.path) - 1)):
            node = sequence.path[position]
            if state := self._latest.get(node) or self._kept.get(node):
                self._start_states[node] = state
                return position + 1
        return 0

    def _cut(self, sequence: Sequence, start: int) -> None:
        """Add the pieces that cover the sequence from position `start` on."""
        path = sequence.path
        depth = 0
        while start < len(path):
            stop = start + max(1, len(sequence.observed_run(start)) - 1)
            piece = _Piece(path[start:stop], path[start - 1] if start else None, depth)
            piece = self._pieces.setdefault(path[stop - 1], piece)  # another sequence may have added it already
            depth = piece.depth + 1
            if stop == len(sequence.request.prompt) - 1 and path[stop - 1].reusable:
                self._prompt_ends.append(path[stop - 1])
            start = stop

    def _keep(self, node: Node, state: State) -> None:
        """Keep a copy of the state, since its tensors are views that would hold on to the whole batch's."""
        self._kept[node] = {
            layer: {name: part.clone() for name, part in layer_state.items()} for layer, layer_state in state.items()
        }
        if len(self._kept) > self._max_kept:
            self._kept.popitem(last=False)

    def _forward(self, mixer: Any, forward: Callable[..., Tensor], hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        """Run all pieces through the mixer's original `forward`. `hidden_states` is [1, rows, hidden]."""
        output = torch.empty_like(hidden_states)
        known = {node: state[mixer] for node, state in self._start_states.items()}
        last_use = {piece.before: piece.depth for piece in self._in_order()}  # after this depth, a state can be freed
        for depth, group in groupby(self._in_order(), lambda piece: piece.depth):
            pieces = list(group)
            steps = [piece for piece in pieces if piece.is_step]
            batches = [[piece] for piece in pieces if not piece.is_step]
            if steps:
                batches.append(steps)
            for batch in batches:
                rows = torch.tensor(
                    [[self._rows[node] for node in piece.nodes] for piece in batch], device=output.device
                )
                before = [known[piece.before] for piece in batch if piece.before]
                advance = self._advance if batch is steps else self._advance_alone
                output[0, rows], after = advance(mixer, forward, hidden_states[0, rows], before)
                for piece, state in zip(batch, after, strict=True):
                    last_node = piece.nodes[-1]
                    known[last_node] = state
                    if last_node in self._end_states:
                        self._end_states[last_node][mixer] = state
            known = {node: state for node, state in known.items() if last_use.get(node, 0) > depth}
        return output

    def _in_order(self) -> list[_Piece]:
        return sorted(self._pieces.values(), key=lambda piece: piece.depth)

    @opaque
    def _advance_alone(self, *arguments: Any) -> tuple[Tensor, list[LayerState]]:
        """`_advance` for a single piece. No batch can affect it, so torch's own operations serve, on one thread."""
        with threads(1) if self._deterministic else nullcontext():
            return self._advance(*arguments)

    def _advance(
        self, mixer: Any, forward: Callable[..., Tensor], inputs: Tensor, before: list[LayerState]
    ) -> tuple[Tensor, list[LayerState]]:
        """Run [pieces, tokens, hidden] on from the states `before`. Return the outputs and the new states."""
        layer = LinearAttentionLayer(self._states_per_layer)
        if before:  # empty at the start of a sequence
            for method, index in before[0]:
                getattr(layer, method)(torch.cat([state[method, index] for state in before]), index)
        limits = getattr(mixer, "time_step_limit", None)
        with _LimitedTimeSteps(limits) if limits else nullcontext():
            cache = Cache([layer] * (mixer.layer_idx + 1))  # the mixer reads only the entry at its own index
            outputs = forward(inputs, **{str(cache_argument(mixer)): cache})
        held = {"update_conv_state": layer.conv_states, "update_recurrent_state": layer.recurrent_states}
        after = {
            (method, index): tensor for method in held for index, tensor in held[method].items() if tensor is not None
        }
        return outputs, [{name: tensor[row : row + 1] for name, tensor in after.items()} for row in range(len(inputs))]


class _LimitedTimeSteps(TorchFunctionMode):
    """Clamp a state-space layer's time step. transformers does so for whole sequences, but not for a single token.

    The time step is the result of the layer's one `softplus`.
    """

    def __init__(self, limits: tuple[float, float]) -> None:
        super().__init__()
        self._limits = limits

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        return result.clamp(*self._limits) if function is torch.nn.functional.softplus else result
