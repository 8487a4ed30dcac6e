"""A model's vision tower with its projector, apart from the language model: an image goes in, and features come out."""

import copy
import inspect
import threading
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from verl_ext.config.settings import ModelSettings
from verl_ext.core.images import Image
from verl_ext.data.processor import Processor
from verl_ext.models.internals import with_children
from verl_ext.models.layers import vision_towers_of

_ATTRIBUTE = "split_off_tower"


class ImageFeatures(NamedTuple):
    """All that a decoder needs of one image."""

    values: Tensor
    """[placeholders, depth, hidden]. Depth 0 replaces the embedding. Qwen3-VL adds depth i after its layer i."""
    offsets: np.ndarray | None
    """With three-row positions, [3, placeholders]: each one's time, row and column, from the image's start."""

    def as_bytes(self) -> bytes:
        offsets = {} if self.offsets is None else {"offsets": torch.from_numpy(self.offsets)}
        return safetensors.torch.save({"values": self.values} | offsets)

    @classmethod
    def from_bytes(cls, data: bytes) -> "ImageFeatures":
        tensors = safetensors.torch.load(data)
        return cls(tensors["values"], tensors["offsets"].numpy() if "offsets" in tensors else None)


class VisionTower(nn.Module):
    """Computes one image's features. Its parameters have the names that they have in the whole model.

    Images go through one at a time, so an image's features never depend on another.
    """

    def __init__(self, wrapper: Any, settings: ModelSettings) -> None:
        super().__init__()
        self.config = copy.copy(wrapper.config)  # `drop_towers` erases the placeholders' ids in the original
        self.model = with_children(wrapper.base_model, [name.partition(".")[2] for name in vision_towers_of(wrapper)])
        self.model.config = self.config
        self._settings = settings
        self._processing = threading.Lock()  # the processor's tokenizer takes one caller at a time

    @cached_property
    def _processor(self) -> Processor:
        return Processor(self._settings)

    def freeze(self, device: torch.device, dtype: torch.dtype) -> None:
        """Make it ready to run without gradients, on a copy of its weights that no longer depends on the files."""
        for parameter in self.requires_grad_(False).parameters():
            parameter.data = parameter.data.to(device, dtype, copy=True)
        self.to(device)

    def forward(self, image: Image) -> ImageFeatures:
        with self._processing:
            inputs = self._processor.pixels(image)
        wanted = inspect.signature(self.model.get_image_features).parameters
        pixels = {name: value.to(self.model.device) for name, value in inputs.items() if name in wanted}
        output = self.model.get_image_features(**pixels, return_dict=True)
        # Each depth comes in parts, one for each tile or crop.
        depths = [torch.cat(list(parts)) for parts in (output.pooler_output, *output.get("deepstack_features", ()))]
        return ImageFeatures(torch.stack(depths, 1), self._offsets(inputs, len(depths[0])))

    def _offsets(self, inputs: dict[str, Tensor], count: int) -> np.ndarray | None:
        if not hasattr(self.model, "get_rope_index"):
            return None
        tokens = torch.full((1, count), self.config.image_token_id)
        positions, _ = self.model.get_rope_index(
            tokens, mm_token_type_ids=torch.ones_like(tokens), image_grid_thw=inputs["image_grid_thw"]
        )
        return positions[:, 0].contiguous().numpy()


def split_off_tower(wrapper: Any, settings: ModelSettings) -> None:
    """Keep a wrapper's tower for `take_tower`, where nothing that walks through the model's layers comes upon it."""
    vars(wrapper)[_ATTRIBUTE] = VisionTower(wrapper, settings).eval()


def take_tower(model: Any) -> VisionTower | None:
    """Take the tower from a model that was loaded for a run with images. Return None if it has none."""
    return vars(model).pop(_ATTRIBUTE, None)
