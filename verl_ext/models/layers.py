"""Finding the parts of a transformers model by their structure, never by the name of the model's family.

A *wrapper* is a multimodal model around a language model, and its *towers* are the parts that encode images or audio. A
*mixer* is a recurrent or convolutional layer, such as Mamba's, that stands in for attention.
"""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from verl_ext.models.internals import is_experts_layer

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
_ROUTER_NAMES = ("gate", "router")
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def is_wrapper(config: Any) -> bool:
    """Return whether the config is that of a multimodal wrapper."""
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and config.get_text_config() is not config


def decoder_of(model: Any) -> Any:
    """Return the module that turns tokens into the last hidden states."""
    return model.base_model.get_decoder() if is_wrapper(model.config) else model.base_model


def towers_of(model: Any) -> list[str]:
    """Return the names of a wrapper's submodules that text never passes through."""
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


def vision_towers_of(model: Any) -> list[str]:
    """Return the names of the submodules that turn pixels into features: the vision tower, and its projector."""
    return [name for name in towers_of(model) if "audio" not in name]


def drop_towers(model: Any) -> None:
    """Remove a wrapper's towers in place, so that it is a plain language model."""
    for name in towers_of(model):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, None)
    # A policy can sample an image placeholder token. The wrapper would blank its embedding to make room for an image,
    # but the decoder alone would not. With the id set to -1, both read it as an ordinary token.
    for name in _PLACEHOLDERS:
        if is_wrapper(model.config) and getattr(model.config, name, None) is not None:
            setattr(model.config, name, -1)


def experts_of(model: nn.Module) -> dict[str, Any]:
    """Return, by name, the mixture-of-experts layers that hold all their experts' matrices in stacked tensors."""
    return {name: part for name, part in model.named_modules() if is_experts_layer(part)}


def expert_layer_numbers(model: nn.Module) -> list[int]:
    """Return the place of each of `experts_of(model)` among all the decoder's layers, dense ones included."""
    return [int(next(part for part in name.split(".") if part.isdecimal())) for name in experts_of(model)]


def routers_of(model: nn.Module) -> list[nn.Module]:
    """Return the router of each of `experts_of(model)`, or nothing if one of them has no router module."""
    routers = []
    for name in experts_of(model):
        # The router is the experts' sibling, unless LoRA has wrapped them.
        path = name.split(".")
        owners = (model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path))))
        found = (child for owner in owners for label, child in owner.named_children() if label in _ROUTER_NAMES)
        if (router := next(found, None)) is None:
            return []
        routers.append(router)
    return routers


def expert_choices(arguments: tuple[Any, ...], named: dict[str, Any]) -> Tensor:
    """Return, from the arguments of a call of an experts layer, the experts that each token goes to: [tokens, top_k].

    They are the only integer tensor, whatever the model calls it.
    """
    return next(tensor for tensor in [*arguments, *named.values()] if not tensor.is_floating_point())


def attention_layers_of(model: nn.Module) -> list[Any]:
    return [part for part in model.modules() if hasattr(part, "is_causal") and hasattr(part, "config")]


def mixers_of(model: nn.Module) -> dict[str, Any]:
    """Return, by name, the recurrent and convolutional layers, which carry a state from each token to the next."""
    return {
        name: part
        for name, part in model.named_modules()
        if any(isinstance(child, nn.Conv1d) for child in part.children()) and cache_argument(part)
    }


def cache_argument(layer: nn.Module) -> str | None:
    """Return the name of the `forward` argument in which a layer takes its state, if it has one."""
    arguments = inspect.signature(type(layer).forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in arguments), None)
