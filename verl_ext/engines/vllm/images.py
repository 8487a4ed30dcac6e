"""Handing images to vLLM as finished inputs: our token ids, and the pixels of our processor.

vLLM's own processor would resize with another library than the learner's, and expand the placeholders again. It runs
only at start-up, on made-up images, to find how much memory the tower needs.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import torch

from verl_ext.config.settings import EngineSettings
from verl_ext.core.images import Image
from verl_ext.core.model_input import ItemSpan, ModelInput
from verl_ext.data.processor import Processor
from verl_ext.data.vision_families import require_vision_family

if TYPE_CHECKING:
    from vllm.inputs import MultiModalInput
    from vllm.multimodal.cache import BaseMultiModalProcessorCache
    from vllm.multimodal.inputs import MultiModalKwargsItem, PlaceholderRange

Tensors = dict[str, torch.Tensor]
_MODALITY = "image"
_SIZES = "image_grid_thw", "num_patches"  # vLLM reads these on the host, also for an image in the prefix cache


class ImageInputs:
    """Builds vLLM's input for a prompt with images.

    Pixels stay in a cache in vLLM's core, which all requests with that image share. This process keeps a list of what
    that cache holds, which is right only if the core gets the requests in the order in which the list saw them.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self._processor = Processor(settings.model)
        self._family = require_vision_family(settings.model).model_type
        self._dtype = getattr(torch, settings.dtype)
        self._runs_alone = settings.deterministic
        self._order = asyncio.Lock()

    @asynccontextmanager
    async def sending(
        self, prompt: ModelInput, cache: BaseMultiModalProcessorCache | None
    ) -> AsyncIterator[MultiModalInput]:
        """Yield the prompt in vLLM's form. It must be sent inside the block."""
        from vllm.inputs import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems

        digests = [span.digest for span in prompt.items]
        ranges = [self._placeholders(prompt, span) for span in prompt.items]
        async with self._order:
            try:
                items = MultiModalKwargsItems({_MODALITY: await self._unsent_items(prompt, cache)})
                yield mm_input(prompt.tokens, items, {_MODALITY: digests}, {_MODALITY: ranges})
            except BaseException:
                if cache is not None:  # the list has seen a request that the core has not
                    cache.clear_cache()
                raise

    def _placeholders(self, prompt: ModelInput, span: ItemSpan) -> PlaceholderRange:
        from vllm.multimodal.inputs import PlaceholderRange

        is_embed = torch.tensor(prompt.tokens[span.start : span.stop]) == self._processor.placeholder_id
        return PlaceholderRange(offset=span.start, length=len(is_embed), is_embed=None if is_embed.all() else is_embed)

    async def _unsent_items(
        self, prompt: ModelInput, cache: BaseMultiModalProcessorCache | None
    ) -> list[MultiModalKwargsItem | None]:
        """Return each image's pixels, or None if the core has them. The list is updated as the core's cache will be."""
        if cache is None:
            return [await asyncio.to_thread(self._item, prompt.images[span.digest]) for span in prompt.items]
        for span in prompt.items:
            cache.touch_sender_cache_item(span.digest)
        items = []
        for span in prompt.items:
            is_new = not cache.is_cached_item(span.digest)
            entry = (await asyncio.to_thread(self._item, prompt.images[span.digest]), ()) if is_new else None
            items.append(cache.get_and_update_item(entry, span.digest)[0])
        return items

    def _item(self, image: Image) -> MultiModalKwargsItem:
        """Process an image, and say how each of its tensors is batched with those of other images."""
        from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItem

        joined, stacked = tower_arguments(self._family, self._processor.pixels(image))
        fields = {
            name: MultiModalFieldConfig.flat(_MODALITY, [slice(0, len(tensor))]) for name, tensor in joined.items()
        }
        fields |= {name: MultiModalFieldConfig.batched(_MODALITY, keep_on_cpu=name in _SIZES) for name in stacked}
        tensors = joined | stacked
        if self._runs_alone:
            # vLLM never batches images that differ in a shared field. Its batch-invariant mode leaves out convolutions
            # and the tower's attention, but with one image at a time their shapes depend on that image alone.
            fields["digest"] = MultiModalFieldConfig.shared(_MODALITY, batch_size=1, keep_on_cpu=True)
            tensors["digest"] = torch.tensor(list(bytes.fromhex(image.digest)))
        cast = {name: data.to(self._dtype) if data.is_floating_point() else data for name, data in tensors.items()}
        return MultiModalKwargsItem({name: fields[name].build_elems(name, data)[0] for name, data in cast.items()})


def tower_arguments(family: str, pixels: Tensors) -> tuple[Tensors, Tensors]:
    """Return one image's tensors as vLLM's model takes them: those that a batch concatenates, and those it stacks."""
    values = pixels["pixel_values"]
    if "image_grid_thw" in pixels:  # Qwen's and GLM's
        return {"pixel_values": values}, {"image_grid_thw": pixels["image_grid_thw"]}
    if family == "idefics3":
        tiles = {"pixel_values": values[0], "pixel_attention_mask": pixels["pixel_attention_mask"][0]}
        return tiles, {"num_patches": torch.tensor([len(values[0])])}
    if family == "gemma3":
        return {"pixel_values": values}, {"num_patches": torch.tensor([len(values)])}
    if family == "gemma4":
        return {}, {"pixel_values": values, "pixel_position_ids": pixels["image_position_ids"]}
    return {}, {"pixel_values": values}
