"""Layers whose result for a row does not depend on the other rows or on the thread count."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_TILE_ROWS = 16
Product = Callable[[Tensor], Tensor]


class PrepackedProduct:
    """oneDNN's product with a weight in its own layout: invariant where probed, and the fastest for few rows.

    A lone row is doubled, because with AVX-512 oneDNN sums a wide one in another order.
    """

    def __init__(self, weight: Tensor) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)
        self._kernel = torch.ops.mkldnn._linear_pointwise

    def __call__(self, rows: Tensor) -> Tensor:
        return self._activated(rows, "none")

    def with_silu(self, rows: Tensor) -> Tensor:
        return self._activated(rows, "swish")

    def combined(self, rows: Tensor, operation: Literal["add", "mul"], other: Tensor) -> Tensor:
        if len(rows) == 1:
            return self.combined(rows.repeat(2, 1), operation, other.repeat(2, 1))[:1]
        return self._kernel.binary(rows, other, self._packed, None, operation)

    def _activated(self, rows: Tensor, activation: str) -> Tensor:
        if len(rows) == 1:
            return self._activated(rows.repeat(2, 1), activation)[:1]
        return self._kernel.default(rows, self._packed, None, activation, [], "")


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
    rows = torch.rand(70, shape[1], generator=generator).to(dtype) - 0.5
    try:
        product = PrepackedProduct(torch.rand(min(shape[0], 2048), shape[1], generator=generator).to(dtype) - 0.5)

        def every_form(rows: Tensor) -> Tensor:
            plain, active = product(rows), product.with_silu(rows)
            return torch.cat([plain, product.combined(rows, "mul", active), product.combined(rows, "add", active)], 1)

        together = every_form(rows)
        return all(torch.equal(every_form(rows[1 : 1 + size]), together[1 : 1 + size]) for size in (1, 2, 5, 17))
    except (RuntimeError, AttributeError):  # this build or processor has no such kernel
        return False


class InvariantLinear(nn.Module):
    """Stands in for a linear layer. With `keep_base`, LoRA adapters can be merged into it again and again."""

    def __init__(self, layer: nn.Linear | Conv1D, deterministic: bool, keep_base: bool) -> None:
        super().__init__()
        self._transposed = isinstance(layer, Conv1D)
        weight = layer.weight.data.T if self._transposed else layer.weight.data
        self.bias, self._device, self._dtype = layer.bias, weight.device, weight.dtype
        self._base = weight if keep_base else None
        self._prepare: Callable[[Tensor], Product] = tiled_product if deterministic else plain_product
        if weight.device.type == "cpu" and _prepacking_is_invariant(weight.shape, weight.dtype):
            self._prepare = PrepackedProduct
        self.load(layer.weight.data)

    def load(self, weight: Tensor) -> None:
        self.product = self._prepare((weight.T if self._transposed else weight).to(self._device, self._dtype))

    def merge(self, down: Tensor, up: Tensor, scale: float) -> None:
        assert self._base is not None
        self.product = self._prepare(self._base + self._prepare(down.T.to(self._base))(up.to(self._base)) * scale)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.of_rows(inputs.reshape(-1, inputs.shape[-1]).contiguous()).view(*inputs.shape[:-1], -1)

    def of_rows(self, rows: Tensor) -> Tensor:
        return self.product(rows) if self.bias is None else self.product(rows).add_(self.bias)

    def release(self) -> None:
        """Forget the weight until the next `load`."""
        vars(self).pop("product", None)


# Torch's fused activations round a tensor's last elements differently from the rest. These are built from
# exp, erf and tanh, which do not, and from arithmetic, which is exact.
class _Silu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        denominator = x.neg().exp_().add_(1)
        return torch.div(x, denominator, out=denominator)


class _Gelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x * math.sqrt(0.5)).erf_().add_(1).mul_(x).mul_(0.5)


class _TanhGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x * x * x * 0.044715 + x).mul_(math.sqrt(2 / math.pi)).tanh_().add_(1).mul_(x).mul_(0.5)


_ACTIVATIONS = {"SiLU": _Silu, "SiLUActivation": _Silu, "GELUActivation": _Gelu, "GELUTanh": _TanhGelu}


def make_invariant(model: Any, deterministic: bool, keep_base: bool) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D):
                setattr(parent, name, InvariantLinear(child, deterministic, keep_base))
            elif deterministic and type(child).__name__ in _ACTIVATIONS:
                setattr(parent, name, _ACTIVATIONS[type(child).__name__]())
