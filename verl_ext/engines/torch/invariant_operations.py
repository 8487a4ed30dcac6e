"""Making the operations between a model's layers batch-invariant, and finding those that cannot be.

Torch's fused functions round a tensor's last elements differently from the rest, and its matmuls and sums choose
their order by the whole tensor's shape. The replacements here are built from arithmetic, which is exactly rounded, and
from exp, log, erf and tanh, which treat every element alike.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function

from verl_ext.engines.torch import gpu
from verl_ext.engines.torch.invariant_rows import GPU_REPLACEMENTS, row_sum

Function = TypeVar("Function", bound=Callable[..., Any])

# The operations that are batch-invariant as they are, named without leading or trailing underscores. On a GPU, those of
# `GPU_REPLACEMENTS` are not.
_DATA_MOVEMENT = """
get set getitem setitem len bool int float index iter size dim numel stride item tolist numpy is_contiguous
is_floating_point to type type_as long half bfloat16 double cpu detach clone contiguous copy view view_as reshape
reshape_as flatten unflatten squeeze unsqueeze transpose swapaxes t permute movedim expand expand_as broadcast_to repeat
repeat_interleave roll flip narrow select split chunk unbind cat concat stack pad gather scatter index_select index_copy
embedding one_hot where masked_fill fill zero tensor as_tensor arange zeros ones full empty zeros_like ones_like
full_like empty_like new_zeros new_ones new_full new_empty new_tensor tril triu dropout set_grad_enabled view_as_real"""
_EXACTLY_ROUNDED = """
add radd iadd sub rsub isub mul rmul imul div truediv rtruediv rdiv itruediv floordiv floor_divide mod
remainder neg abs square sqrt rsqrt reciprocal floor clamp clip relu maximum minimum max min amax amin eq ne lt le
gt ge and or invert logical_not all any diff nonzero bincount topk sort argsort argmax outer"""
_ELEMENTWISE = "exp log log1p erf tanh sin cos"
_ROW_BY_ROW = "softmax log_softmax layer_norm rms_norm"
_INVARIANT = set(f"{_DATA_MOVEMENT} {_EXACTLY_ROUNDED} {_ELEMENTWISE} {_ROW_BY_ROW}".split())
_OPAQUE: set[Callable[..., Any]] = set()


def opaque(function: Function) -> Function:
    """Mark a function as batch-invariant, so that `InvariantOperations` neither replaces nor checks what it calls."""
    # The wrapper makes the whole call one torch function, and torch turns a mode off while the mode handles a call.
    marked = wrap_torch_function(lambda *arguments, **_: arguments)(function)
    _OPAQUE.add(marked)
    return cast(Function, marked)


def _sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))"""
    return x.float().neg().exp_().add_(1).reciprocal_().to(x.dtype)


def _silu(x: Tensor, inplace: bool = False) -> Tensor:
    """x / (1 + exp(-x))"""
    denominator = x.neg().exp_().add_(1)
    return torch.div(x, denominator, out=denominator)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """x / 2 * (1 + erf(x / sqrt(2))), or x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))"""
    if approximate == "tanh":
        return (x * x * x * 0.044715 + x).mul_(math.sqrt(2 / math.pi)).tanh_().add_(1).mul_(x).mul_(0.5)
    return (x * math.sqrt(0.5)).erf_().add_(1).mul_(x).mul_(0.5)


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, or x itself past the threshold"""
    return torch.where(x * beta > threshold, x, (x.float() * beta).exp_().log1p_().div_(beta).to(x.dtype))


def _pow(x: Tensor, exponent: Any) -> Tensor | None:
    """Accept only the exponents that torch computes by multiplication, division or a square root."""
    return x.pow(exponent) if isinstance(exponent, (int, float)) and exponent in (2, 3, 0.5, -0.5, -1) else None


def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor | None:
    """Sum along one dimension by adding its second half to its first, until one term is left.

    torch's own sum serves where it is invariant: for integers, and along contiguous rows on a CPU.
    """
    along_rows = dim in (-1, x.ndim - 1)
    if x.is_floating_point() and along_rows and gpu.uses_triton(x.device):
        return (row_sum(x)[..., None] if keepdim else row_sum(x)).to(dtype or x.dtype)
    if not x.is_floating_point() or along_rows:
        return x.contiguous().sum(dim, keepdim, dtype=dtype)
    if not isinstance(dim, int):
        return None
    terms = x.float().movedim(dim, 0)
    while len(terms) > 1:
        half = len(terms) // 2
        odd = terms[2 * half :]  # the last term if their number is odd, else empty
        terms = terms[:half] + terms[half : 2 * half]
        terms[: len(odd)] += odd
    return (terms.movedim(0, dim) if keepdim else terms[0]).to(dtype or x.dtype)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    if dim in (-1, x.ndim - 1) and not gpu.uses_triton(x.device):
        return x.contiguous().mean(dim, keepdim)
    total = _sum(x, dim, keepdim)
    return None if total is None else total / x.shape[dim]


def _matmul(left: Tensor, right: Tensor) -> Tensor | None:
    if left.shape[-1] == 1:  # an outer product, as of positions and frequencies
        return left @ right
    if right.ndim > 1 and right.shape[-1] == 1:  # a matrix times a column vector
        return _sum(left * right.mT, dim=-1, keepdim=True)
    return None


def _conv1d(x: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 0, groups: int = 1) -> Tensor | None:
    """Compute a depthwise convolution of [batch, channels, length] with a weight of [channels, 1, kernel]."""
    if weight.shape[:2] != (groups, 1):
        return None
    # [batch, channels, outputs, kernel]
    taps = F.pad(x, (padding, padding)).unfold(-1, weight.shape[-1], 1).float() * weight
    start = taps.new_zeros(()) if bias is None else bias[:, None]
    return sum(taps.unbind(-1), start).to(x.dtype)


_REPLACEMENTS: dict[str, Callable[..., Tensor | None]] = {
    "sigmoid": _sigmoid,
    "silu": _silu,
    "gelu": _gelu,
    "softplus": _softplus,
    "pow": _pow,
    "sum": _sum,
    "mean": _mean,
    "matmul": _matmul,
    "bmm": _matmul,
    "conv1d": _conv1d,
}
"""Invariant versions of operations, by name. Each returns None for arguments that it cannot handle."""


def _has_floats(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_floats, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and value.is_floating_point()


class InvariantOperations(TorchFunctionMode):
    """A torch function mode that replaces operations by invariant versions. `unknown` lists those that have none."""

    def __init__(
        self, matmul_for: Callable[[Tensor], Callable[[Tensor], Callable[[Tensor], Tensor]]], device: torch.device
    ) -> None:
        super().__init__()
        self._matmul_for = matmul_for
        self._replacements = _REPLACEMENTS | {"linear": self._linear}
        if gpu.uses_triton(device):
            self._replacements |= GPU_REPLACEMENTS
        self._invariant = _INVARIANT - self._replacements.keys()
        self.unknown: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        if function in _OPAQUE or name.strip("_") in self._invariant:
            return function(*args, **kwargs)
        try:
            # `__pow__` is replaced as `pow` is. The in-place `pow_` is not, since no replacement works in place.
            replacement = self._replacements.get(name.strip("_") if name.startswith("__") else name)
            result = replacement(*args, **kwargs) if replacement else None
        except TypeError:  # an argument that the replacement does not take
            result = None
        if result is None:
            result = function(*args, **kwargs)
            if _has_floats([args, kwargs, result]):  # whole numbers are exact
                self.unknown.add(name.strip("_"))
        return result

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply by a small matrix that is not in a linear layer, such as a router's."""
        build_matmul = self._matmul_for(weight)
        rows = build_matmul(weight)(x.reshape(-1, x.shape[-1]).contiguous())
        return (rows if bias is None else rows + bias).view(*x.shape[:-1], -1)
