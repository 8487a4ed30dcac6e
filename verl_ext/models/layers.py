"""The parts of a transformers model, told apart by what they are and never by the family's name."""

import inspect
from typing import Any

from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def is_wrapper(config: Any) -> bool:
    """Whether the language model was published inside one that also reads images."""
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and config.get_text_config() is not config


def decoder_of(model: Any) -> Any:
    """What turns tokens into the last hidden states."""
    return model.base_model.get_decoder() if is_wrapper(model.config) else model.base_model


def towers_of(model: Any) -> list[str]:
    """The names of a wrapper's parts that text never passes through."""
    if not is_wrapper(model.config):
        return []
    needed = decoder_of(model), model.get_output_embeddings()

    def unneeded(module: nn.Module, prefix: str) -> list[str]:
        found = []
        for name, child in module.named_children():
            if not any(part in needed for part in child.modules()):
                found.append(prefix + name)
            elif child not in needed:
                found += unneeded(child, f"{prefix}{name}.")
        return found

    return unneeded(model, "")


def drop_towers(model: Any) -> None:
    for name in towers_of(model):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, None)
    # A policy can sample a placeholder. The wrapper would blank it to make room for an image, and the decoder reads it.
    for name in _PLACEHOLDERS:
        if is_wrapper(model.config) and getattr(model.config, name, None) is not None:
            setattr(model.config, name, -1)


def experts_of(model: nn.Module) -> dict[str, Any]:
    """The layers that hold all their experts' matrices in stacked tensors."""
    return {name: part for name, part in model.named_modules() if hasattr(part, "_apply_gate")}


def attention_layers_of(model: nn.Module) -> list[Any]:
    return [part for part in model.modules() if hasattr(part, "is_causal") and hasattr(part, "config")]


def mixers_of(model: nn.Module) -> dict[str, Any]:
    """The recurrent and convolutional layers, which carry a state from each token to the next."""
    return {
        name: part
        for name, part in model.named_modules()
        if any(isinstance(child, nn.Conv1d) for child in part.children()) and cache_argument(part)
    }


def cache_argument(layer: nn.Module) -> str | None:
    """The argument in which the layer takes its state."""
    arguments = inspect.signature(type(layer).forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in arguments), None)
