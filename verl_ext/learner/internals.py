"""The private names of torch and transformers that the learner uses."""

from typing import Any

from torch import nn
from torch.distributed.tensor import debug

from verl_ext.core.private_api import private_attribute


def attention_implementation(config: Any) -> str:
    """Return the name that `set_attn_implementation` takes. transformers has no public way to read it."""
    return private_attribute(config, "_attn_implementation", "transformers")


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts of a module's parameters and buffers. Unlike `setattr`, they accept any tensor."""
    return private_attribute(module, "_parameters", "torch"), private_attribute(module, "_buffers", "torch")


def clear_sharding_caches() -> None:
    """Drop the meshes that DTensor has cached on this thread."""
    private_attribute(debug, "_clear_sharding_prop_cache", "torch")()
