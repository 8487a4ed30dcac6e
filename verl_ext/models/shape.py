"""Reading a model's sizes from its layers, for estimates of memory and FLOPs."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from verl_ext.core.shape import AttentionShape, ExpertShape, ModelShape
from verl_ext.models.layers import attention_layers_of, experts_of


def shape_of(model: Any) -> ModelShape:
    """Return the sizes of a model, which may be on the meta device."""
    config = model.config.get_text_config()
    embeddings = model.get_input_embeddings().weight  # [vocabulary, hidden]
    # transformers derives every decoder block from `GradientCheckpointingLayer`.
    layers = [part for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]
    blocks = list(map(_parameter_count, layers))
    in_embeddings = sum(_parameter_count(part) for part in model.modules() if isinstance(part, nn.Embedding))
    head = model.get_output_embeddings()
    active_parameters = _parameter_count(model) - in_embeddings
    if head and head.weight is embeddings:  # a tied head multiplies with the embeddings after all
        active_parameters += embeddings.numel()
    intermediate = _int_attribute(config, "intermediate_size", 4 * embeddings.shape[1])
    experts_per_token = _experts_per_token(config)
    for experts in experts_of(model).values():
        active_size = _parameter_count(experts) * experts_per_token // len(experts.down_proj)
        active_parameters -= _parameter_count(experts) - active_size
        # `down_proj` is [experts, hidden, intermediate], or [experts, intermediate, hidden] if transposed.
        intermediate = experts_per_token * experts.down_proj.shape[1 if experts.is_transposed else 2]
    return ModelShape(
        parameters=_parameter_count(model),
        active_parameters=active_parameters,
        largest_block=max(blocks, default=0),
        outside_blocks=_parameter_count(model) - sum(blocks),
        layers=len(blocks) or _int_attribute(config, "num_hidden_layers", 1),
        hidden=embeddings.shape[1],
        intermediate=intermediate,
        vocabulary=len(embeddings),
        attention=tuple(_attention(layer, config, embeddings.shape[1]) for layer in attention_layers_of(model)),
        linear_widths=sum(  # a matrix with a row for each token is the embeddings or the head, which get no LoRA
            sum(weight.shape) for weight in model.parameters() if weight.ndim == 2 and len(weight) < len(embeddings)
        ),
        norms=max((_norm_count(layer, embeddings.shape[1]) for layer in layers), default=2),
        experts=_expert_shape(list(experts_of(model).values()), experts_per_token),
    )


def _expert_shape(layers: list[Any], per_token: int) -> ExpertShape | None:
    if not layers:
        return None
    count = len(layers[0].down_proj)
    first_dimensions = {tensor.shape[:1] for layer in layers for tensor in (*layer.parameters(), *layer.buffers())}
    return ExpertShape(
        layers=len(layers),
        count=count,
        per_token=per_token,
        parameters=max(map(_parameter_count, layers)),
        stack_widths=tuple(
            (name, count * sum(stack.shape[1:])) for name, stack in layers[0].named_parameters() if stack.ndim == 3
        ),
        is_divisible=first_dimensions == {(count,)} and {layer.num_experts for layer in layers} == {count},
    )


def _norm_count(block: nn.Module, hidden: int) -> int:
    """Count a block's norms over all the hidden states, by their weights."""
    return sum(name.endswith("weight") and weight.shape == (hidden,) for name, weight in block.named_parameters())


def _parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _int_attribute(owner: Any, name: str, default: int) -> int:
    """Return an integer attribute of a config or layer, its maximum if it is a list, or else `default`."""
    try:
        value = getattr(owner, name, None)
    except RuntimeError:  # transformers raises this for a field that differs between layers
        return default
    return (max(value) if isinstance(value, list) else value) or default


def _experts_per_token(config: Any) -> int:
    return _int_attribute(config, "num_experts_per_tok", _int_attribute(config, "top_k_experts", 1))


def _attention(layer: Any, config: Any, hidden: int) -> AttentionShape:
    heads = _int_attribute(config, "num_attention_heads", 1)
    shared_window = None if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)
    return AttentionShape(
        heads=heads,
        key_heads=max(1, heads // _int_attribute(layer, "num_key_value_groups", 1)),
        width=_int_attribute(layer, "qk_head_dim", _int_attribute(layer, "head_dim", hidden // heads)),
        window=getattr(layer, "sliding_window", shared_window),
    )
