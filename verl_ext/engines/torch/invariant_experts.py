"""Batch-invariant experts: a token's result does not depend on which other tokens go to its experts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from verl_ext.engines.torch import gpu, internals
from verl_ext.engines.torch.invariant_layers import InvariantLinear, triton_matmul, with_adapter
from verl_ext.engines.torch.invariant_operations import opaque
from verl_ext.models.adapters import Adapter
from verl_ext.models.layers import experts_of


class ListedStack(nn.Module):
    """The experts' matrices on a CPU, as one linear layer each."""

    def __init__(self, stack: Tensor, transposed: bool, deterministic: bool, keep_base: bool) -> None:
        super().__init__()
        self.experts = [InvariantLinear(weight, None, transposed, deterministic, keep_base) for weight in stack]

    def load(self, stack: Tensor) -> None:
        for expert, weight in zip(self.experts, stack, strict=True):
            expert.load(weight)

    def merge(self, adapter: Adapter) -> None:
        for expert, down, up in zip(self.experts, adapter.down, adapter.up, strict=True):
            expert.merge(adapter._replace(down=down, up=up))

    def release(self) -> None:
        for expert in self.experts:
            expert.release()


class GroupedStack(nn.Module):
    """The experts' matrices on a GPU, in one tensor, so that one kernel serves them all."""

    def __init__(self, stack: Tensor, transposed: bool, deterministic: bool, keep_base: bool) -> None:
        super().__init__()
        self._transposed, self._device, self._dtype = transposed, stack.device, stack.dtype
        self._base = (stack.mT if transposed else stack) if keep_base else None
        self.load(stack)

    def load(self, stack: Tensor) -> None:
        stack = stack.mT if self._transposed else stack
        self.matrices = stack.to(self._device, self._dtype, copy=True, memory_format=torch.contiguous_format)

    def merge(self, adapter: Adapter) -> None:
        assert self._base is not None
        self.matrices = self._base.new_empty(self._base.shape)
        for matrix, base, down, up in zip(self.matrices, self._base, adapter.down, adapter.up, strict=True):
            matrix.copy_(with_adapter(base, adapter._replace(down=down, up=up), triton_matmul))

    def release(self) -> None:
        vars(self).pop("matrices", None)

    @opaque
    def forward(self, rows: Tensor, bounds: Tensor) -> Tensor:
        """Multiply the rows from `bounds[i]` to `bounds[i + 1]` by expert `i`'s matrix."""
        from verl_ext.engines.torch.gpu.matmul import grouped_matmul

        return grouped_matmul(rows, self.matrices, bounds)


InvariantStack = ListedStack | GroupedStack
"""A batch-invariant replacement for a tensor that holds one matrix of each expert."""


def _grouped_experts_forward(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """`_experts_forward` for a `GroupedStack`. A token's experts are added up in the order of the router's choices."""
    experts, order = top_k_index.flatten().long().sort(stable=True)
    bounds = torch.searchsorted(experts, torch.arange(layer.num_experts + 1, device=experts.device))

    def project(name: str, rows: Tensor) -> Tensor:
        outputs = getattr(layer, name)(rows, bounds)
        return outputs + getattr(layer, f"{name}_bias")[experts] if layer.has_bias else outputs

    up_name, activate = _up_projection(layer)
    outputs = project("down_proj", activate(project(up_name, hidden_states[order // top_k_index.shape[1]])))
    by_token = outputs[order.argsort()].view(*top_k_index.shape, -1)
    return sum((by_token.float() * top_k_weights[..., None]).unbind(1), torch.zeros(())).to(hidden_states.dtype)


def _up_projection(layer: Any) -> tuple[str, Callable[[Tensor], Tensor]]:
    """Return the name of the experts' first matrices, and the activation that follows them."""
    return ("gate_up_proj", internals.gate_of(layer)) if layer.has_gate else ("up_proj", layer.act_fn)


def _experts_forward(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Add up each token's experts in the order of their numbers, whichever other tokens are routed to them.

    `hidden_states` is [tokens, hidden]. The router's choices and their weights are [tokens, top_k].
    """

    def project(name: str, expert: int, rows: Tensor) -> Tensor:
        outputs = getattr(layer, name).experts[expert](rows)
        return outputs + getattr(layer, f"{name}_bias")[expert] if layer.has_bias else outputs

    up_name, activate = _up_projection(layer)
    total = torch.zeros_like(hidden_states, dtype=torch.float32)
    choices = top_k_index.flatten()
    by_expert = choices.argsort(stable=True).split(choices.bincount().tolist())  # indices into `choices`
    for expert, routed in enumerate(by_expert):
        if len(routed):
            tokens = routed // top_k_index.shape[1]
            outputs = project("down_proj", expert, activate(project(up_name, expert, hidden_states[tokens])))
            total[tokens] += outputs * top_k_weights.flatten()[routed, None]
    return total.to(hidden_states.dtype)


def make_experts_invariant(model: Any, deterministic: bool, keep_base: bool) -> None:
    """Replace the model's experts, in place."""
    on_gpu = gpu.uses_triton(model.device)
    if on_gpu and not deterministic:
        return  # transformers' grouped matmul for experts is faster, though not batch-invariant
    make_stack, forward = (GroupedStack, _grouped_experts_forward) if on_gpu else (ListedStack, _experts_forward)
    for layer in experts_of(model).values():
        for name in ("gate_up_proj" if layer.has_gate else "up_proj", "down_proj"):
            stack = getattr(layer, name).data
            delattr(layer, name)
            setattr(layer, name, make_stack(stack, layer.is_transposed, deterministic, keep_base))
        layer.forward = functools.partial(forward, layer)
