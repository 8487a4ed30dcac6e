"""Batch-invariant layers: their result for a row depends neither on the other rows nor on the thread count."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from verl_ext.engines.torch import gpu
from verl_ext.engines.torch.bfloat16_matmul import Bfloat16Matmul
from verl_ext.engines.torch.invariant_operations import opaque
from verl_ext.kernels import internals
from verl_ext.kernels.rounding import add_rounded
from verl_ext.models.adapters import Adapter

_TILE_ROWS = 16
Matmul = Callable[[Tensor], Tensor]
"""Multiplies [rows, inputs] by one fixed weight of [outputs, inputs], which gives [rows, outputs]."""


class PrepackedMatmul:
    """oneDNN's float32 matmul with a prepacked weight, which is the fastest for few rows.

    Two workarounds keep it invariant, and `matmul_for` checks that they suffice. A single row is doubled, because with
    AVX-512 oneDNN sums a long row in another order if it comes alone. A plain matmul goes through an activation that
    changes nothing, because without one torch 2.16 picks its kernel by the row count.
    """

    def __init__(self, weight: Tensor) -> None:
        pack, self._kernel = internals.onednn_linear()
        self._packed = pack(weight.contiguous(), 64)  # the row count that oneDNN tunes the layout for

    def __call__(self, rows: Tensor) -> Tensor:
        return self._activated(rows, "leaky_relu", 1.0)  # with a slope of 1, the identity

    def with_silu(self, rows: Tensor) -> Tensor:
        return self._activated(rows, "swish")

    def combined(self, rows: Tensor, operation: Literal["add", "mul"], other: Tensor) -> Tensor:
        """Add `other` to the result, or multiply by it, within the same kernel."""
        if len(rows) == 1:
            return self.combined(rows.repeat(2, 1), operation, other.repeat(2, 1))[:1]
        return self._kernel.binary(rows, other, self._packed, None, operation)

    def _activated(self, rows: Tensor, activation: str, *slope: float) -> Tensor:
        if len(rows) == 1:
            return self._activated(rows.repeat(2, 1), activation, *slope)[:1]
        return self._kernel.default(rows, self._packed, None, activation, slope, "")


def tiled_matmul(weight: Tensor) -> Matmul:
    """Return a matmul that runs in tiles of a fixed size. Any BLAS then picks the same kernel for every call."""
    weight = weight.clone()

    def matmul(rows: Tensor) -> Tensor:
        padding_rows = -len(rows) % _TILE_ROWS
        tiles = F.pad(rows, (0, 0, 0, padding_rows)).split(_TILE_ROWS)
        return torch.cat([F.linear(tile, weight) for tile in tiles])[: len(rows)]

    return matmul


def triton_matmul(weight: Tensor) -> Matmul:
    from verl_ext.engines.torch.gpu.matmul import matmul

    return functools.partial(matmul, weight=weight.clone(memory_format=torch.contiguous_format))


def plain_matmul(weight: Tensor) -> Matmul:
    return functools.partial(F.linear, weight=weight.clone())


@functools.cache
def _prepacking_is_invariant(shape: torch.Size) -> bool:
    """Return whether, for a random weight of this shape, small batches get the same bits as they do in a large one."""
    if not torch.backends.mkldnn.is_available():
        return False
    generator = torch.Generator().manual_seed(0)
    rows = torch.rand(150, shape[1], generator=generator) - 0.5
    try:
        matmul = PrepackedMatmul(torch.rand(min(shape[0], 2048), shape[1], generator=generator) - 0.5)

        def every_form(rows: Tensor) -> Tensor:
            plain, active = matmul(rows), matmul.with_silu(rows)
            return torch.cat([plain, matmul.combined(rows, "mul", active), matmul.combined(rows, "add", active)], 1)

        together = every_form(rows)
        return all(torch.equal(every_form(rows[1 : 1 + size]), together[1 : 1 + size]) for size in (1, 2, 5, 17, 70))
    except RuntimeError:  # this processor has no such kernel
        return False


def matmul_for(weight: Tensor, deterministic: bool = True) -> Callable[[Tensor], Matmul]:
    """Choose the matmul for weights like this one, [outputs, inputs]. Return a function from weight to `Matmul`."""
    if gpu.uses_triton(weight.device):
        return triton_matmul if deterministic else plain_matmul
    if weight.dtype == torch.bfloat16:
        return Bfloat16Matmul
    if _prepacking_is_invariant(weight.shape):
        return PrepackedMatmul
    return tiled_matmul if deterministic else plain_matmul


def with_adapter(base: Tensor, adapter: Adapter, build_matmul: Callable[[Tensor], Matmul]) -> Tensor:
    """Return `base + up @ down * scale` as [outputs, inputs], computed by a batch-invariant matmul."""
    times_down = build_matmul(adapter.down.T.to(base))
    return add_rounded(base, times_down(adapter.up.to(base)) * adapter.scale)


class InvariantLinear(nn.Module):
    """A batch-invariant replacement for a linear layer.

    `transposed` says that weights come as [inputs, outputs], as in GPT-2's `Conv1D`. `keep_base` keeps the original
    weight, so that each new LoRA adapter can be merged into it.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, transposed: bool, deterministic: bool, keep_base: bool):
        super().__init__()
        matrix = weight.T if transposed else weight
        self._transposed = transposed
        self.bias = bias
        self._device, self._dtype = weight.device, weight.dtype
        self._base = matrix if keep_base else None
        self._build_matmul = matmul_for(matrix, deterministic)
        self.weight = weight.new_empty(0)  # some models look at it for its dtype or its device
        self.load(weight)

    def load(self, weight: Tensor) -> None:
        self.matmul = self._build_matmul((weight.T if self._transposed else weight).to(self._device, self._dtype))

    def merge(self, adapter: Adapter) -> None:
        assert self._base is not None
        self.matmul = self._build_matmul(with_adapter(self._base, adapter, self._build_matmul))

    @opaque
    def forward(self, inputs: Tensor) -> Tensor:
        return self.of_rows(inputs.reshape(-1, inputs.shape[-1]).contiguous()).view(*inputs.shape[:-1], -1)

    def of_rows(self, rows: Tensor) -> Tensor:
        return self.matmul(rows) if self.bias is None else self.matmul(rows).add_(self.bias)

    def release(self) -> None:
        """Free the weight until the next `load`."""
        vars(self).pop("matmul", None)


def make_invariant(model: Any, deterministic: bool, keep_base: bool) -> None:
    """Replace the model's linear layers, in place."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D):
                transposed = type(child) is Conv1D
                replacement = InvariantLinear(child.weight.data, child.bias, transposed, deterministic, keep_base)
                setattr(parent, name, replacement)
