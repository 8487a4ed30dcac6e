"""Converting the learners' tensors to what vLLM loads: the names and the layout of the model's published files."""

from collections.abc import Iterable, Iterator
from itertools import chain

import torch

from verl_ext.config.settings import EngineSettings
from verl_ext.models.adapters import AdapterReader, adapted_tensors
from verl_ext.models.checkpoint_layout import CheckpointLayout, NamedTensor, empty_model, require_arrival
from verl_ext.models.config import load_model_config
from verl_ext.models.layers import drop_towers
from verl_ext.models.stored import stored_names, stored_tensors
from verl_ext.weights.shards import Bucket

_BUCKET_BYTES = 512 * 2**20


class WeightTranslator:
    """Renames and reshapes the learners' tensors for vLLM. With merged LoRA, it adds the adapters to the base."""

    def __init__(self, settings: EngineSettings) -> None:
        self._model, self._device = settings.model, settings.device
        self._dtype = getattr(torch, settings.dtype)
        trusted = settings.model.trust_remote_code
        empty = empty_model(load_model_config(self._model.path, trusted, self._model.override_config), trusted)
        self._layout = CheckpointLayout.of(empty, stored_names(self._model.path))
        drop_towers(empty)  # the layout keeps this model, in which adapters must match the language model only

    def whole_model(self, buckets: Iterable[Bucket]) -> Iterator[Bucket]:
        """Yield all of the model's tensors, in buckets. Raise before the end if the learners left one out."""
        layout, model = self._layout, self._model
        stored = stored_tensors(model.path) if model.lora_rank or layout.buffers else {}
        tensors = (item for bucket in buckets for item in bucket.items())
        if model.lora_rank:
            reader = AdapterReader(layout.model, model.lora_scale, model.target_parameters)
            adapters = dict(reader.adapters((name, tensor.clone()) for name, tensor in tensors))
            require_arrival(adapted_tensors(layout.model, model), adapters, "vLLM")
            trained = layout.merged(stored, adapters, layout.parameters, self._device, self._dtype)
        else:
            trained = layout.convert(self._checked(tensors))
        buffers = layout.merged(stored, adapters={}, names=layout.buffers)  # never trained, so read from the files
        return _in_buckets(chain(trained, buffers))

    def _checked(self, tensors: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        arrived = set()
        for name, tensor in tensors:
            arrived.add(name)
            yield name, tensor
        require_arrival(self._layout.parameters, arrived, "vLLM")


def _in_buckets(tensors: Iterable[NamedTensor]) -> Iterator[Bucket]:
    bucket, size = Bucket(), 0
    for name, tensor in tensors:
        bucket[name] = tensor
        size += tensor.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    yield bucket
