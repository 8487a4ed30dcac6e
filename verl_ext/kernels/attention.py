"""The options of a model's attention layers, and the hook through which transformers hands attention to our kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

Positions = TypeVar("Positions", int, np.ndarray)


@dataclass(frozen=True)
class Window:
    """A sliding window: a token sees the last `size` tokens.

    If `chunked`, it sees only those in its own chunk of that size.
    """

    size: int
    chunked: bool = False

    def __getitem__(self, index: tuple[slice, ...]) -> "Window":
        """Allow `mask[:, :]` and the like: a model gets a `Window` in place of its mask, and Gemma 4 slices it."""
        if any(part.start or part.stop is not None for part in index):
            raise ValueError("it uses a part of its mask")
        return self

    def earliest(self, positions: Positions) -> Positions:
        """Return the first position that each of these positions sees."""
        if self.chunked:
            return positions - positions % self.size
        return (positions - self.size + 1) * (positions >= self.size)  # max(..., 0), for an int or an array


@dataclass(frozen=True)
class AttentionOptions:
    """The options of one attention layer: its scale, window, soft cap and sinks."""

    scale: float
    window: Window | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """Attention sinks, as [heads]: a learned score that joins each softmax, but has no value vector."""

    @property
    def is_plain_softmax(self) -> bool:
        return not self.softcap and self.sinks is None

    def weights(self, scores: Tensor, mask: Tensor) -> Tensor:
        """Return the attention weights, from scaled scores as [..., heads, queries, keys] and a mask of 0 and -inf."""
        scores = (torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores) + mask
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Compute attention with a dense mask. The tensors are [batch, heads, tokens, width]."""
        if self.is_plain_softmax:
            return F.scaled_dot_product_attention(query, key, value, mask, scale=self.scale, enable_gqa=True)
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        return self.weights((query @ key.mT).float() * self.scale, mask).to(value.dtype) @ value


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask into one that is added to the scores: 0 where visible, and -inf elsewhere."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""An attention function.

It takes a layer, and queries, keys and values as [1, heads, tokens, width], and returns [1, tokens, heads, width].
"""

IMPLEMENTATION_NAME = "verl_ext"
"""The name of our attention implementation. A model that is set to it takes an `Attend` as its argument `attend`."""


def _window(config: Any, use_vmap: bool = False, local_size: int | None = None, **_: Any) -> Window | None:
    """Replace transformers' mask builder. The model passes the result to its layers where it would pass the mask."""
    if use_vmap:  # transformers sets this when a model adds a mask function of its own
        raise ValueError("its mask is more than a causal window")
    if not local_size:
        return None
    return Window(local_size, chunked=local_size == getattr(config, "attention_chunk_size", None))


def _attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    attend: Attend,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Replace transformers' attention function. `attention_mask` is what `_window` returned, and `s_aux` the sinks.

    This module's error messages become the reason in a note to the user, in which "it" is the model.
    """
    extras = [
        name for name, given in arguments.items() if isinstance(given, Tensor) and name not in ("s_aux", "position_ids")
    ]
    if extras or isinstance(attention_mask, Tensor):
        raise ValueError(f"its attention also depends on {extras[0] if extras else 'a mask of its own'}")
    scale = arguments.get("scaling") or query.shape[-1] ** -0.5
    options = AttentionOptions(scale, attention_mask, arguments.get("softcap"), arguments.get("s_aux"))
    if (value_width := value.shape[-1]) == query.shape[-1]:
        return attend(layer, query, key, value, options), None
    # The kernels need keys and values of one width. Padding with zeros changes no score and no output.
    width = max(value_width, query.shape[-1])
    query, key, value = (F.pad(part, (0, width - part.shape[-1])) for part in (query, key, value))
    return attend(layer, query, key, value, options)[..., :value_width].contiguous(), None


AttentionInterface.register(IMPLEMENTATION_NAME, _attention)
AttentionMaskInterface.register(IMPLEMENTATION_NAME, _window)
