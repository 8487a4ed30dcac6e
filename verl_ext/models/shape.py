"""Reading a model's sizes from its layers, for estimates of memory and FLOPs."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from verl_ext.core.shape import AttentionShape, ModelShape
from verl_ext.models.layers import attention_layers_of, experts_of


def shape_of(model: Any) -> ModelShape:
    """Return the sizes of a model, which may be on the meta device."""
    config, embeddings = model.config.get_text_config(), model.get_input_embeddings().weight
    blocks = [_size(part) for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]
    in_embeddings = sum(_size(part) for part in model.modules() if isinstance(part, nn.Embedding))
    head = model.get_output_embeddings()
    multiplied = _size(model) - in_embeddings + (embeddings.numel() if head and head.weight is embeddings else 0)
    intermediate, active = _setting(config, "intermediate_size", 4 * embeddings.shape[1]), _experts_per_token(config)
    for experts in experts_of(model).values():
        multiplied -= _size(experts) - _size(experts) * active // len(experts.down_proj)
        intermediate = active * experts.down_proj.shape[1 if experts.is_transposed else 2]
    return ModelShape(
        parameters=_size(model),
        multiplied=multiplied,
        largest_block=max(blocks, default=0),
        outside_blocks=_size(model) - sum(blocks),
        layers=len(blocks) or _setting(config, "num_hidden_layers", 1),
        hidden=embeddings.shape[1],
        intermediate=intermediate,
        vocabulary=len(embeddings),
        attention=tuple(_attention(layer, config, embeddings.shape[1]) for layer in attention_layers_of(model)),
        linear_widths=sum(
            sum(weight.shape) for weight in model.parameters() if weight.ndim == 2 and len(weight) < len(embeddings)
        ),
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _setting(owner: Any, name: str, default: int) -> int:
    """Return an integer attribute of a config or layer, its maximum if it is a list, or else `default`."""
    try:
        value = getattr(owner, name, None)
    except RuntimeError:  # transformers raises this for a field that differs between layers
        return default
    return (max(value) if isinstance(value, list) else value) or default


def _experts_per_token(config: Any) -> int:
    return _setting(config, "num_experts_per_tok", _setting(config, "top_k_experts", 1))


def _attention(layer: Any, config: Any, hidden: int) -> AttentionShape:
    heads = _setting(config, "num_attention_heads", 1)
    shared_window = None if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)
    return AttentionShape(
        heads=heads,
        key_heads=max(1, heads // _setting(layer, "num_key_value_groups", 1)),
        width=_setting(layer, "qk_head_dim", _setting(layer, "head_dim", hidden // heads)),
        window=getattr(layer, "sliding_window", shared_window),
    )
