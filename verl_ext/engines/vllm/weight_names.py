"""Converting the learners' tensors to what vLLM loads: the names and the layout of the model's published files."""

from collections.abc import Iterable, Iterator
from itertools import chain

import torch

from verl_ext.config.settings import EngineSettings
from verl_ext.models.adapters import AdapterReader, adapted_tensors
from verl_ext.models.checkpoint_layout import CheckpointLayout, NamedTensor, empty_model, require_arrival
from verl_ext.models.config import load_model_config
from verl_ext.models.layers import drop_towers, vision_towers_of
from verl_ext.models.stored import stored_names, stored_tensors
from verl_ext.weights.shards import Bucket

_BUCKET_BYTES = 512 * 2**20
_NESTED_TOWERS = "clip_vision_model", "siglip_vision_model"


class WeightTranslator:
    """Renames and reshapes the learners' tensors for vLLM. With merged LoRA, it adds the adapters to the base."""

    def __init__(self, settings: EngineSettings) -> None:
        self._model, self._device = settings.model, settings.device
        self._dtype = getattr(torch, settings.dtype)
        trusted = settings.model.trust_remote_code
        empty = empty_model(load_model_config(self._model.path, trusted, self._model.override_config), trusted)
        names, reads_images = stored_names(self._model.path), bool(self._model.reads_images)
        self._layout = CheckpointLayout.of(empty, names, trains_tower=reads_images)
        is_frozen = reads_images and not self._model.trains_tower
        frozen = tuple(f"{name}." for name in vision_towers_of(empty)) if is_frozen else ()
        self._trained = [name for name in self._layout.parameters if not name.startswith(frozen)]
        self._constant = [name for name in self._layout.parameters if name.startswith(frozen)] + self._layout.buffers
        """What no learner sends. Every update reads it from the files, since vLLM drops all weights when it sleeps."""
        self._has_inner_tower = reads_images and empty.config.vision_config.model_type in _NESTED_TOWERS
        if not self._model.trains_tower:
            drop_towers(empty)  # the layout keeps this model, in which adapters must match the language model only

    def whole_model(self, buckets: Iterable[Bucket]) -> Iterator[Bucket]:
        """Yield all of the model's tensors, in buckets. Raise before the end if the learners left one out."""
        layout, model = self._layout, self._model
        stored = stored_tensors(model.path) if model.lora_rank or self._constant else {}
        tensors = (item for bucket in buckets for item in bucket.items())
        if model.lora_rank:
            reader = AdapterReader(layout.model, model.lora_scale, model.target_parameters)
            adapters = dict(reader.adapters((name, tensor.clone()) for name, tensor in tensors))
            require_arrival(adapted_tensors(layout.model, model), adapters, "vLLM")
            trained = layout.merged(stored, adapters, self._trained, self._device, self._dtype)
        else:
            trained = layout.convert(self._checked(tensors))
        whole = chain(trained, layout.merged(stored, adapters={}, names=self._constant))
        return _in_buckets((self._vllm_name(name), tensor) for name, tensor in whole)

    def _vllm_name(self, name: str) -> str:
        """Give a CLIP or SigLIP tower the inner module that vLLM expects, and that transformers 5 no longer saves."""
        is_flat = self._has_inner_tower and "vision_model." not in name
        return name.replace("vision_tower.", "vision_tower.vision_model.") if is_flat else name

    def _checked(self, tensors: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        arrived = set()
        for name, tensor in tensors:
            arrived.add(name)
            yield name, tensor
        require_arrival(self._trained, arrived, "vLLM")


def _in_buckets(tensors: Iterable[NamedTensor]) -> Iterator[Bucket]:
    bucket, size = Bucket(), 0
    for name, tensor in tensors:
        bucket[name] = tensor
        size += tensor.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    yield bucket
