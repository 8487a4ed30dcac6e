"""The two precisions of a single CPU learner. In both, activations, master weights and summed gradients are float32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from verl_ext.kernels import bfloat16
from verl_ext.kernels.cpu import matmuls


class Precision:
    """How the fused layers and the output head multiply. This class rounds nothing. Use it with autograd off."""

    def operand(self, values: Tensor) -> Tensor:
        """Return the values as a matmul reads them, so that several matmuls can share one rounded copy."""
        return values

    def rounded(self, weights: Tensor) -> Tensor:
        """Return weights that go into no matmul, such as a norm's, with the values that an engine has for them."""
        return weights

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute `F.linear`. `weight` is a parameter, or the transpose of one."""
        return matmuls.linear(inputs, weight, bias)

    def add_linear(self, total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
        """Add `linear(rows, weight)` to `total` in place, and return `total`."""
        return matmuls.add_matmul(total, rows, weight.T)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """Add `left @ right` to `total` in place, and return `total`. Neither factor is a parameter."""
        return matmuls.add_matmul(total, left, right)

    @contextmanager
    def constant_weights(self) -> Iterator[None]:
        """Return a context within which no weight changes."""
        yield


class Bfloat16Precision(Precision):
    """Matmuls in bfloat16, whose results are widened to float32 again."""

    def __init__(self) -> None:
        self._copies: dict[int, Tensor] | None = None
        """Within `constant_weights`, each weight's rounded copy by the weight's address."""

    def operand(self, values: Tensor) -> Tensor:
        return values.bfloat16()

    def rounded(self, weights: Tensor) -> Tensor:
        return weights.bfloat16().float()

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs = bfloat16.linear(inputs, self._copy_of(weight)).float()
        return outputs if bias is None else outputs.add_(self.rounded(bias))

    def add_linear(self, total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
        return total.add_(bfloat16.linear(rows, self._copy_of(weight)))

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        right, size = right.bfloat16(), matmuls.ROWS_PER_ADD
        for total_rows, rows in zip(total.split(size), left.split(size), strict=True):
            total_rows.add_(bfloat16.linear(rows, right.T))
        return total

    @contextmanager
    def constant_weights(self) -> Iterator[None]:
        self._copies = {}
        try:
            yield
        finally:
            self._copies = None

    def _copy_of(self, weight: Tensor) -> Tensor:
        if self._copies is None or weight.dtype == torch.bfloat16:
            return weight
        if not weight.is_contiguous():
            return self._copy_of(weight.T).T if weight.T.is_contiguous() else weight
        if weight.data_ptr() not in self._copies:
            self._copies[weight.data_ptr()] = weight.detach().bfloat16()
        return self._copies[weight.data_ptr()].view_as(weight)
