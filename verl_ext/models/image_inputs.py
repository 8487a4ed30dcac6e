"""How a decoder reads images: where their features go, which positions their tokens get, and what those tokens see.

A wrapper's own `forward` does all this for whole, separate sequences. The prefix tree and the paged engine have
neither, so they call the decoder with what is worked out here.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from verl_ext.core.errors import RunError
from verl_ext.core.model_input import ItemSpan
from verl_ext.kernels.attention import Window, additive_mask
from verl_ext.kernels.transfers import to_device
from verl_ext.models.tower import ImageFeatures


class Placement(NamedTuple):
    """What images mean for each token of a sequence, or of a pass. The last axis of each array runs over the tokens."""

    positions: np.ndarray
    """The rotary positions, in one row or in three."""
    last_seen: np.ndarray
    """The last token that each sees under two-way attention: the end of its run of placeholders, or else itself."""
    image: np.ndarray
    """The digest of a placeholder's image, and an empty string for text."""
    feature: np.ndarray
    """Which of that image's features the placeholder gets."""

    def select(self, tokens: slice | np.ndarray | list[int]) -> "Placement":
        return Placement(*(part[..., tokens] for part in self))

    @classmethod
    def join(cls, parts: Sequence["Placement"]) -> "Placement":
        return cls(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))


class ImageReader:
    """The way in which one model's decoder takes images. `config` is the wrapper's."""

    def __init__(self, config: Any) -> None:
        text = self._text_config = config.get_text_config()
        self._placeholder: int = config.image_token_id
        self._position_rows = 3 if hasattr(config, "vision_start_token_id") or config.model_type == "glm4v" else 1
        self._two_way_everywhere = config.model_type == "gemma3"
        self._two_way_in_windows = getattr(text, "use_bidirectional_attention", None) == "vision"

    @property
    def has_two_way_layers(self) -> bool:
        return self._two_way_everywhere or self._two_way_in_windows

    def is_two_way(self, window: Window | None) -> bool:
        """Return whether, in a layer with this window, an image's tokens also see those that follow them."""
        return self._two_way_everywhere or (self._two_way_in_windows and window is not None)

    def place(
        self, tokens: np.ndarray, items: Sequence[ItemSpan], features: Mapping[str, ImageFeatures], length: int
    ) -> Placement:
        """Work out one sequence's placement. Past `tokens`, it goes on with text up to `length`."""
        positions = np.tile(np.arange(length), (self._position_rows, 1))
        placement = Placement(positions, np.arange(length), np.full(length, "", object), np.zeros(length, np.int64))
        for start, stop, digest in items:
            values, offsets = features[digest]
            places = start + np.flatnonzero(tokens[start:stop] == self._placeholder)
            if len(places) != len(values):
                raise RunError(
                    f"A vision tower makes {len(values)} features of an image that takes {len(places)} tokens. Check "
                    "that data.mm_processor_kwargs fits the model, and that any other model has the same processor."
                )
            placement.image[places], placement.feature[places] = digest, np.arange(len(places))
            run_ends = places[np.append(np.diff(places) > 1, True)]
            placement.last_seen[places] = run_ends[run_ends.searchsorted(places)]
            if offsets is not None:  # an image advances the position by its longer side, not by its tokens
                positions[:, places] = positions[0, start] + offsets
                positions[:, stop:] += offsets.max() + 1 - len(places)
        return placement

    def decoder_inputs(
        self, decoder: Any, tokens: Tensor, placement: Placement, features: Mapping[str, ImageFeatures]
    ) -> dict[str, Any]:
        """Return the decoder's arguments. `tokens` are [batch, length], and `placement` covers them row by row."""
        positions = to_device(placement.positions, tokens.device).view(-1, *tokens.shape)
        inputs: dict[str, Any] = {"position_ids": positions if len(positions) == 3 else positions[0]}
        places = np.flatnonzero(placement.image != "")
        if not len(places):
            return inputs | {"input_ids": tokens}
        rows = to_device(places, tokens.device)
        # Gemma 4 looks tokens up again in each layer, and takes the padding token for an image's.
        tokens = tokens.flatten().index_fill(0, rows, self._text_config.pad_token_id or 0).view_as(tokens)
        embeddings = decoder.get_input_embeddings()(tokens)
        values = _gathered(placement.select(places), features, tokens.device).to(embeddings.dtype)
        inputs["inputs_embeds"] = embeddings.flatten(0, 1).index_copy(0, rows, values[:, 0]).view_as(embeddings)
        if getattr(decoder, "hidden_size_per_layer_input", None):
            inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(tokens, None)
        if "deepstack_visual_embeds" in inspect.signature(type(decoder).forward).parameters:
            inputs["visual_pos_masks"] = to_device(placement.image != "", tokens.device).view_as(tokens)
            inputs["deepstack_visual_embeds"] = list(values[:, 1:].unbind(1))
        return inputs

    def dense_masks(self, last_seen: np.ndarray, like: Tensor) -> dict[str, Tensor]:
        """Return a mask for each type of layer, for transformers' own attention. `last_seen` is [batch, length]."""
        keys = np.arange(last_seen.shape[1])
        masks = {}
        for name, window in (("full_attention", None), ("sliding_attention", Window(self._text_config.sliding_window))):
            last = last_seen if self.is_two_way(window) else np.broadcast_to(keys, last_seen.shape)
            first = window.earliest(keys) if window else np.zeros_like(keys)
            visible = (keys <= last[:, None, :, None]) & (keys >= first[:, None])
            masks[name] = additive_mask(to_device(visible, like.device), like.dtype)
        return masks


def _gathered(placeholders: Placement, features: Mapping[str, ImageFeatures], device: torch.device) -> Tensor:
    """Return the features of these placeholders, as [placeholders, depth, hidden]."""
    digests = list(dict.fromkeys(placeholders.image))
    tables = [features[digest].values for digest in digests]
    first_rows = dict(zip(digests, np.cumsum([0, *map(len, tables)]), strict=False))
    rows = np.array([first_rows[digest] for digest in placeholders.image]) + placeholders.feature
    table = torch.cat([to_device(table, device) for table in tables])
    return table.index_select(0, to_device(rows, device))
