"""A hand-written decoder for Llama and similar models on CPU, with fewer operations than transformers' one.

Each matmul streams its weights through the processor's caches and evicts everything else. A small operation between two
of them therefore costs far more than its arithmetic.

With bfloat16 weights, the residual stream, the norms, attention and the KV cache stay in float32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_ext.engines.torch.bfloat16_matmul import Bfloat16Matmul, tile_rows
from verl_ext.engines.torch.invariant_layers import InvariantLinear, PrepackedMatmul
from verl_ext.engines.torch.paged_attention import PagedAttention
from verl_ext.kernels.attention import AttentionOptions, Window
from verl_ext.models.layers import decoder_of

OVERHEAD_ROWS = 20
"""Reading the weights once takes about as long as multiplying this many rows with them."""
_FAMILIES = {f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")}


def supports(model: Any) -> bool:
    """Return whether `decode` can run this model."""
    decoder = decoder_of(model)
    if type(decoder).__module__ not in _FAMILIES or decoder.config.hidden_act != "silu":
        return False
    linears = {name: layer for name, layer in decoder.named_modules() if isinstance(layer, InvariantLinear)}
    may_have_bias = "q_proj", "k_proj", "v_proj"
    return all(
        isinstance(layer.matmul, PrepackedMatmul | Bfloat16Matmul)
        and (layer.bias is None or name.endswith(may_have_bias))
        for name, layer in linears.items()
    )


def padded(rows: int) -> int:
    """Round a row count up: to a multiple of 2 below 32, of 4 below 64, and of 8 from there on.

    oneDNN compiles a kernel for each row count that it meets, which takes as long as a small forward pass.
    """
    if rows < 32:
        step = 2
    elif rows < 64:
        step = 4
    else:
        step = 8
    padding = -rows % step
    return rows + padding


def decode(decoder: Any, attention: PagedAttention, embeddings: Tensor, positions: Tensor) -> Tensor:
    """Return the last hidden states. They and the embeddings are [rows, hidden], and the positions [rows]."""
    count = len(embeddings)
    # In bfloat16, one padding to whole tiles here spares each matmul its own.
    padding = -count % tile_rows() if embeddings.dtype == torch.bfloat16 else padded(count) - count
    hidden, positions = F.pad(embeddings.float(), (0, 0, 0, padding)), F.pad(positions, (0, padding))
    cos, sin = (part[0, :, None] for part in decoder.rotary_emb(hidden, positions[None]))  # [rows, 1, head_dim]
    sin[..., : sin.shape[-1] // 2].neg_()  # see `_rotate`
    shared_window = decoder.config.sliding_window if decoder.config.model_type == "mistral" else None
    has_head_norms = hasattr(decoder.layers[0].self_attn, "q_norm")
    for layer in decoder.layers:
        self_attn, mlp = layer.self_attn, layer.mlp
        shape = len(hidden), -1, self_attn.head_dim  # [rows, heads, head_dim]
        rows = _normalise(hidden, layer.input_layernorm)
        queries, keys, values = (
            part.of_rows(rows).view(shape) for part in (self_attn.q_proj, self_attn.k_proj, self_attn.v_proj)
        )
        if has_head_norms:
            queries, keys = _normalise(queries, self_attn.q_norm), _normalise(keys, self_attn.k_norm)
        window = getattr(self_attn, "sliding_window", shared_window)
        options = AttentionOptions(self_attn.scaling, Window(window) if window else None)
        attended = attention.attend(self_attn, _rotate(queries, cos, sin), _rotate(keys, cos, sin), values, options)
        hidden = self_attn.o_proj.matmul.combined(attended.flatten(1), "add", hidden)
        rows = _normalise(hidden, layer.post_attention_layernorm)
        # hidden + down(up(rows) * silu(gate(rows))), with each elementwise step fused into a matmul
        gated = mlp.up_proj.matmul.combined(rows, "mul", mlp.gate_proj.matmul.with_silu(rows))
        hidden = mlp.down_proj.matmul.combined(gated, "add", hidden)
    return _normalise(hidden[:count], decoder.norm)


def _normalise(rows: Tensor, norm: Any) -> Tensor:
    return torch.rms_norm(rows, rows.shape[-1:], norm.weight.float(), norm.variance_epsilon)


def _rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Apply the rotary embedding, `heads * cos + rotate_half(heads) * sin`. This overwrites `heads`.

    `rotate_half` swaps the two halves and negates the first. Here `roll` swaps them, and `signed_sin` has the sign.
    """
    return heads.roll(heads.shape[-1] // 2, -1).mul_(signed_sin).add_(heads.mul_(cos))
