"""Fused forward and backward passes for Llama-style layers, on a single CPU learner.

They save fewer activations than autograd would, and add each weight's gradient straight to its `.grad`. They replace
`forward` on the stock modules, whose parameters stay where they are.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verl_ext.kernels.cpu.paired_passes import in_turn
from verl_ext.kernels.cpu.precision import Precision

# The model families whose norms and MLPs are known to use Llama's formulas.
_FAMILIES = "Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Granite"
_NORMS = {f"{family}RMSNorm" for family in _FAMILIES}
_MLPS = {f"{family}MLP" for family in _FAMILIES}


def gradient_of(weight: Tensor) -> Tensor:
    """Return `weight.grad`, which is set to zeros first if there is none yet."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def _add_weight_gradient(weight: Tensor, grad_outputs: Tensor, inputs: Tensor, precision: Precision) -> None:
    """Add to `.grad` inside the matmul. Autograd would allocate a new tensor for each micro-batch, then add it."""
    if weight.requires_grad:
        in_turn(weight, lambda: precision.add_matmul(gradient_of(weight), grad_outputs.T, inputs))


def _add_row_sums(parameter: Tensor | None, rows: Tensor) -> None:
    """Sum `rows` over all tokens, and add that to the `.grad` of a bias or of a norm's weight."""
    if parameter is not None and parameter.requires_grad:
        total = rows.flatten(0, -2).sum(0)
        in_turn(parameter, lambda: gradient_of(parameter).add_(total))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, precision: Precision) -> Tensor:
        inputs = precision.operand(inputs)
        ctx.save_for_backward(inputs)
        ctx.weight, ctx.bias, ctx.precision = weight, bias, precision
        return precision.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        [inputs], precision = ctx.saved_tensors, ctx.precision
        rows = precision.operand(grad.flatten(0, -2))
        _add_weight_gradient(ctx.weight, rows, inputs.flatten(0, -2), precision)
        _add_row_sums(ctx.bias, grad)
        grad_inputs = precision.linear(rows, ctx.weight.T).view(inputs.shape) if ctx.needs_input_grad[0] else None
        return grad_inputs, None, None, None


class _GatedMlp(torch.autograd.Function):
    """SwiGLU: `down(silu(gate(x)) * up(x))`.

    It saves two tensors of the intermediate size for the backward pass, where autograd would save four.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, precision: Precision
    ) -> Tensor:
        inputs = precision.operand(inputs)
        gate, up = precision.linear(inputs, gate_weight), precision.linear(inputs, up_weight)
        ctx.save_for_backward(inputs, precision.operand(gate), precision.operand(up))  # a matmul's results lose nothing
        ctx.weights, ctx.precision = (gate_weight, up_weight, down_weight), precision
        return precision.linear(F.silu(gate).mul_(up), down_weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gate_weight, up_weight, down_weight), precision = ctx.weights, ctx.precision
        inputs, gate, up, rows = (tensor.flatten(0, -2) for tensor in (*ctx.saved_tensors, precision.operand(grad)))
        gate, up = gate.to(grad.dtype), up.to(grad.dtype)
        activated = F.silu(gate)
        _add_weight_gradient(down_weight, rows, activated * up, precision)
        grad_hidden = precision.linear(rows, down_weight.T)
        grad_up = precision.operand(activated.mul_(grad_hidden))
        grad_gate = precision.operand(torch.ops.aten.silu_backward(grad_hidden.mul_(up), gate))
        _add_weight_gradient(gate_weight, grad_gate, inputs, precision)
        _add_weight_gradient(up_weight, grad_up, inputs, precision)
        grad_inputs = precision.add_linear(precision.linear(grad_gate, gate_weight.T), grad_up, up_weight.T)
        return grad_inputs.view(grad.shape), None, None, None, None


class _RmsNorm(torch.autograd.Function):
    """`y = normed * weight`, where `normed = x * scale` and `scale = 1 / sqrt(mean(x^2) + epsilon)`.

    The gradient is `dx = scale * (dy * weight - normed * mean(dy * weight * normed))`, with means over the width.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float, precision: Precision) -> Tensor:
        scale = inputs.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, scale)
        ctx.parameter, ctx.weight = weight, precision.rounded(weight)
        return (inputs * scale).mul_(ctx.weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, scale = ctx.saved_tensors
        weight = ctx.weight
        normed = inputs * scale
        grad_times_normed = grad * normed
        _add_row_sums(ctx.parameter, grad_times_normed)
        minus_mean = (grad_times_normed @ weight)[..., None] / -len(weight)
        return normed.mul_(minus_mean).addcmul_(grad, weight).mul_(scale), None, None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None, precision: Precision) -> Tensor:
        ctx.tokens, ctx.weight, ctx.padding = tokens.flatten(), weight, padding
        return precision.rounded(F.embedding(tokens, weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        rows = grad.flatten(0, -2)
        if ctx.padding is not None:  # as in torch, a lookup gives the padding token's row no gradient
            rows = rows.masked_fill((ctx.tokens == ctx.padding)[:, None], 0)
        weight, tokens = ctx.weight, ctx.tokens
        in_turn(weight, lambda: gradient_of(weight).index_add_(0, tokens, rows))
        return None, None, None, None


def _is_plain_gated_mlp(layer: Any) -> bool:
    if type(layer).__name__ not in _MLPS or type(layer.act_fn).__name__ not in ("SiLU", "SiLUActivation"):
        return False
    parts = layer.gate_proj, layer.up_proj, layer.down_proj
    return all(type(part) is nn.Linear and part.bias is None for part in parts)


def _fused_forward(layer: Any, precision: Precision) -> Callable[[Tensor], Tensor] | None:
    """Return the fused replacement for a layer's `forward`, or None if there is none for its type."""
    if type(layer) is nn.Linear:
        return lambda inputs: _Linear.apply(inputs, layer.weight, layer.bias, precision)
    if type(layer) is nn.Embedding:
        return lambda tokens: _Embedding.apply(tokens, layer.weight, layer.padding_idx, precision)
    if type(layer).__name__ in _NORMS:
        return lambda inputs: _RmsNorm.apply(inputs, layer.weight, layer.variance_epsilon, precision)
    if _is_plain_gated_mlp(layer):
        return lambda x: _GatedMlp.apply(
            x, layer.gate_proj.weight, layer.up_proj.weight, layer.down_proj.weight, precision
        )
    return None


def use_fused_layers(model: nn.Module, precision: Precision | None) -> None:
    """Switch the fused layers on in this precision, or with None off, for every layer of the model that has one."""
    for layer in model.modules():
        forward = _fused_forward(layer, precision or Precision())
        if forward is None:
            continue
        if precision:
            vars(layer)["forward"] = forward  # an instance attribute, which hides the class's method
        else:
            vars(layer).pop("forward", None)


def all_parameters_fused(model: nn.Module, frozen_too: bool = False) -> bool:
    """Return whether every trained parameter lies in a fused layer.

    Only then can micro-batches run in pairs: autograd would add a gradient whenever it is ready, in no fixed order.
    """
    owners = [
        layer
        for layer in model.modules()
        if any(frozen_too or p.requires_grad for p in layer.parameters(recurse=False))
    ]
    is_known_family = any(type(layer).__name__ in _NORMS for layer in model.modules())
    return is_known_family and all(_fused_forward(layer, Precision()) for layer in owners)
