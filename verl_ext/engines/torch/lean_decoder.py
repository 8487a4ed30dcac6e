"""A hand-written decoder for Llama and similar models in float32 on CPU, with fewer operations than transformers' one.

Each matmul streams its weights through the processor's caches and evicts everything else. A small operation between two
of them therefore costs far more than its arithmetic.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verl_ext.engines.torch.invariant_layers import InvariantLinear, PrepackedProduct
from verl_ext.engines.torch.paged_attention import PagedAttention
from verl_ext.kernels.attention import AttentionOptions, Window
from verl_ext.models.layers import decoder_of

OVERHEAD_ROWS = 20
"""Reading the weights once takes about as long as multiplying this many rows with them."""
_FAMILIES = {f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")}


def suits(model: Any) -> bool:
    """Return whether `decode` can run this model."""
    decoder = decoder_of(model)
    if type(decoder).__module__ not in _FAMILIES or decoder.config.hidden_act != "silu" or model.dtype != torch.float32:
        return False
    linears = {name: layer for name, layer in decoder.named_modules() if isinstance(layer, InvariantLinear)}
    may_have_bias = "q_proj", "k_proj", "v_proj"
    return all(
        isinstance(layer.matmul, PrepackedProduct) and (layer.bias is None or name.endswith(may_have_bias))
        for name, layer in linears.items()
    )


def padded(rows: int) -> int:
    """Round a row count up to one of a few sizes, since oneDNN compiles a kernel for each, which takes as long as a
    small pass.
    """
    return rows + -rows % min(max(2, 1 << rows.bit_length() >> 4), 8)


def decode(decoder: Any, attention: PagedAttention, tokens: Tensor, positions: Tensor) -> Tensor:
    """Return the last hidden state of each token."""
    count = len(tokens)
    tokens, positions = (F.pad(part, (0, padded(count) - count)) for part in (tokens, positions))
    hidden = decoder.embed_tokens(tokens)
    cos, sin = (part[0, :, None] for part in decoder.rotary_emb(hidden, positions[None]))
    sin[..., : sin.shape[-1] // 2].neg_()
    shared_window = decoder.config.sliding_window if decoder.config.model_type == "mistral" else None
    has_head_norms = hasattr(decoder.layers[0].self_attn, "q_norm")
    for layer in decoder.layers:
        self_attn, mlp = layer.self_attn, layer.mlp
        shape, rows = (len(hidden), -1, self_attn.head_dim), _normalise(hidden, layer.input_layernorm)
        queries, keys, values = (
            part.of_rows(rows).view(shape) for part in (self_attn.q_proj, self_attn.k_proj, self_attn.v_proj)
        )
        if has_head_norms:
            queries, keys = _normalise(queries, self_attn.q_norm), _normalise(keys, self_attn.k_norm)
        window = getattr(self_attn, "sliding_window", shared_window)
        options = AttentionOptions(self_attn.scaling, Window(window) if window else None)
        mixed = attention.attend(self_attn, _rotate(queries, cos, sin), _rotate(keys, cos, sin), values, options)
        hidden = self_attn.o_proj.matmul.combined(mixed.flatten(1), "add", hidden)
        rows = _normalise(hidden, layer.post_attention_layernorm)
        gated = mlp.up_proj.matmul.combined(rows, "mul", mlp.gate_proj.matmul.with_silu(rows))
        hidden = mlp.down_proj.matmul.combined(gated, "add", hidden)
    return _normalise(hidden[:count], decoder.norm)


def _normalise(rows: Tensor, norm: nn.Module) -> Tensor:
    return torch.rms_norm(rows, rows.shape[-1:], norm.weight, norm.variance_epsilon)  # type: ignore[arg-type]


def _rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return heads.roll(heads.shape[-1] // 2, -1).mul_(signed_sin).add_(heads.mul_(cos))
