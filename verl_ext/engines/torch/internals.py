"""The private names of transformers that the torch engine uses."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from verl_ext.core.private_api import private_attribute


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    """Return the function by which a layer of gated experts combines its gate and up projections."""
    return private_attribute(experts, "_apply_gate", "transformers")
