"""Layers whose result for a row does not depend on the other rows or on the thread count."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from verl_ext.engines.torch import internals
from verl_ext.engines.torch.invariant_operations import opaque
from verl_ext.models.adapters import Adapter
from verl_ext.models.layers import experts_of

_TILE_ROWS = 16
Product = Callable[[Tensor], Tensor]


class PrepackedProduct:
    """oneDNN's product with a weight in its own layout: invariant where probed, and the fastest for few rows.

    A lone row is doubled, because with AVX-512 oneDNN sums a wide one in another order. And a plain product
    goes through an activation that changes nothing, because without one torch 2.16 picks its kernel by the row count.
    """

    def __init__(self, weight: Tensor) -> None:
        pack, self._kernel = internals.onednn_linear()
        self._packed = pack(weight.contiguous(), 64)

    def __call__(self, rows: Tensor) -> Tensor:
        return self._activated(rows, "leaky_relu", 1.0)

    def with_silu(self, rows: Tensor) -> Tensor:
        return self._activated(rows, "swish")

    def combined(self, rows: Tensor, operation: Literal["add", "mul"], other: Tensor) -> Tensor:
        if len(rows) == 1:
            return self.combined(rows.repeat(2, 1), operation, other.repeat(2, 1))[:1]
        return self._kernel.binary(rows, other, self._packed, None, operation)

    def _activated(self, rows: Tensor, activation: str, *slope: float) -> Tensor:
        if len(rows) == 1:
            return self._activated(rows.repeat(2, 1), activation, *slope)[:1]
        return self._kernel.default(rows, self._packed, None, activation, slope, "")


def tiled_product(weight: Tensor) -> Product:
    """Any BLAS picks the same kernel when every call has the same shape."""
    weight = weight.clone()

    def product(rows: Tensor) -> Tensor:
        tiles = F.pad(rows, (0, 0, 0, -len(rows) % _TILE_ROWS)).split(_TILE_ROWS)
        return torch.cat([F.linear(tile, weight) for tile in tiles])[: len(rows)]

    return product


def plain_product(weight: Tensor) -> Product:
    return functools.partial(F.linear, weight=weight.clone())


@functools.cache
def _prepacking_is_invariant(shape: torch.Size, dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    generator = torch.Generator().manual_seed(0)
    rows = torch.rand(150, shape[1], generator=generator).to(dtype) - 0.5
    try:
        product = PrepackedProduct(torch.rand(min(shape[0], 2048), shape[1], generator=generator).to(dtype) - 0.5)

        def every_form(rows: Tensor) -> Tensor:
            plain, active = product(rows), product.with_silu(rows)
            return torch.cat([plain, product.combined(rows, "mul", active), product.combined(rows, "add", active)], 1)

        together = every_form(rows)
        return all(torch.equal(every_form(rows[1 : 1 + size]), together[1 : 1 + size]) for size in (1, 2, 5, 17, 70))
    except RuntimeError:  # this processor has no such kernel for this dtype
        return False


def product_for(weight: Tensor, deterministic: bool = True) -> Callable[[Tensor], Product]:
    """What prepares a matrix of this shape, as [outputs, inputs], for multiplying."""
    if weight.device.type == "cpu" and _prepacking_is_invariant(weight.shape, weight.dtype):
        return PrepackedProduct
    return tiled_product if deterministic else plain_product


def with_adapter(base: Tensor, adapter: Adapter, prepare: Callable[[Tensor], Product]) -> Tensor:
    """For one matrix as [outputs, inputs]. The adapter's own product must not round by the thread count either."""
    return base + prepare(adapter.down.T.to(base))(adapter.up.to(base)) * adapter.scale


class InvariantLinear(nn.Module):
    """Stands in for a linear layer. With `keep_base`, LoRA adapters can be merged into it again and again."""

    def __init__(self, weight: Tensor, bias: Tensor | None, transposed: bool, deterministic: bool, keep_base: bool):
        super().__init__()
        self._transposed, matrix = transposed, weight.T if transposed else weight
        self.bias, self._device, self._dtype = bias, weight.device, weight.dtype
        self._base = matrix if keep_base else None
        self._prepare = product_for(matrix, deterministic)
        self.weight = weight.new_empty(0)  # some models look at it for its dtype or its device
        self.load(weight)

    def load(self, weight: Tensor) -> None:
        self.product = self._prepare((weight.T if self._transposed else weight).to(self._device, self._dtype))

    def merge(self, adapter: Adapter) -> None:
        assert self._base is not None
        self.product = self._prepare(with_adapter(self._base, adapter, self._prepare))

    @opaque
    def forward(self, inputs: Tensor) -> Tensor:
        return self.of_rows(inputs.reshape(-1, inputs.shape[-1]).contiguous()).view(*inputs.shape[:-1], -1)

    def of_rows(self, rows: Tensor) -> Tensor:
        return self.product(rows) if self.bias is None else self.product(rows).add_(self.bias)

    def release(self) -> None:
        """Forget the weight until the next `load`."""
        vars(self).pop("product", None)


class InvariantStack(nn.Module):
    """Stands in for a tensor that holds one matrix of each expert."""

    def __init__(self, stack: Tensor, transposed: bool, deterministic: bool, keep_base: bool) -> None:
        super().__init__()
        self.experts = [InvariantLinear(own, None, transposed, deterministic, keep_base) for own in stack]

    def load(self, stack: Tensor) -> None:
        for expert, weight in zip(self.experts, stack, strict=True):
            expert.load(weight)

    def merge(self, adapter: Adapter) -> None:
        for expert, down, up in zip(self.experts, adapter.down, adapter.up, strict=True):
            expert.merge(adapter._replace(down=down, up=up))

    def release(self) -> None:
        for expert in self.experts:
            expert.release()


def _through_experts(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """A token's experts are added up in the order of their numbers, whoever else is routed to them."""

    def project(name: str, expert: int, rows: Tensor) -> Tensor:
        outputs = getattr(layer, name).experts[expert](rows)
        return outputs + getattr(layer, f"{name}_bias")[expert] if layer.has_bias else outputs

    first, activate = ("gate_up_proj", internals.gate_of(layer)) if layer.has_gate else ("up_proj", layer.act_fn)
    total, choices = torch.zeros_like(hidden_states, dtype=torch.float32), top_k_index.flatten()
    for expert, own in enumerate(choices.argsort(stable=True).split(choices.bincount().tolist())):
        if len(own):
            tokens = own // top_k_index.shape[1]
            outputs = project("down_proj", expert, activate(project(first, expert, hidden_states[tokens])))
            total[tokens] += outputs * top_k_weights.flatten()[own, None]
    return total.to(hidden_states.dtype)


def make_invariant(model: Any, deterministic: bool, keep_base: bool) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D):
                stand_in = InvariantLinear(
                    child.weight.data, child.bias, type(child) is Conv1D, deterministic, keep_base
                )
                setattr(parent, name, stand_in)
    # On a GPU, transformers' grouped product is the quicker one.
    for layer in experts_of(model).values() if deterministic or model.device.type == "cpu" else ():
        for name in ("gate_up_proj" if layer.has_gate else "up_proj", "down_proj"):
            stack = getattr(layer, name).data
            delattr(layer, name)
            setattr(layer, name, InvariantStack(stack, layer.is_transposed, deterministic, keep_base))
        layer.forward = functools.partial(_through_experts, layer)
