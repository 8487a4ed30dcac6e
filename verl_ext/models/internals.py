"""The private and undocumented names of transformers and torch that `models/` needs. A missing one is a clear error."""

import copy
from typing import Any

import torch
from torch import nn

from verl_ext.core.private_api import private_attribute

_LOADING = "transformers.core_model_loading"
_EXPERT_ATTRIBUTES = "has_gate", "has_bias", "is_transposed", "_apply_gate"
"""What transformers' `use_experts_implementation` adds to a layer of stacked experts, and our fast paths read."""

dot_natural_key = private_attribute(_LOADING, "dot_natural_key", "transformers")
rename_source_key = private_attribute(_LOADING, "rename_source_key", "transformers")
revert_weight_conversion = private_attribute(_LOADING, "revert_weight_conversion", "transformers")


def conversion_rules(model: Any) -> tuple[list[Any], list[Any]]:
    """Return the rules by which transformers renames a model's stored tensors, and those by which it reshapes them."""
    rules = private_attribute("transformers.conversion_mapping", "get_model_conversion_mapping", "transformers")(model)
    renaming = private_attribute(_LOADING, "WeightRenaming", "transformers")
    converter = private_attribute(_LOADING, "WeightConverter", "transformers")
    renamings = [rule for rule in rules if isinstance(rule, renaming)]
    return renamings, [rule for rule in rules if isinstance(rule, converter)]


def is_experts_layer(layer: nn.Module) -> bool:
    """Return whether a layer holds stacked experts.

    Either of two attributes marks such a layer, and it must then have all that we read. Otherwise a renamed attribute
    would make a mixture of experts pass for a dense model.
    """
    if not (hasattr(layer, "has_gate") or hasattr(layer, "_apply_gate")):
        return False
    for name in _EXPERT_ATTRIBUTES:
        private_attribute(layer, name, "transformers")
    return True


def can_set_attention(model: Any) -> bool:
    """Return whether `set_attn_implementation` works on a model. Where it does not, it only logs a warning."""
    return private_attribute(model, "_can_set_attn_implementation", "transformers")()


def build_from_config(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Build exactly this class in this dtype. The public `from_config` chooses a class itself."""
    return private_attribute(model_class, "_from_config", "transformers")(config, dtype=dtype)


def is_compiler_error(error: Exception) -> bool:
    """Return whether `torch.compile` raised the error. Its errors have no public base class."""
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


def with_children(module: nn.Module, names: list[str]) -> Any:
    """Return a shallow copy of a module that has only the named children, which it shares with the original."""
    children = private_attribute(module, "_modules", "torch")
    twin = copy.copy(module)
    vars(twin)["_modules"] = {name: children[name] for name in names}
    return twin
