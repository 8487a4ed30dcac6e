"""A learner rank's end of the weight channel."""

import torch
from torch import nn

from verl_ext.checkpoint.shards import Shard, buckets_of
from verl_ext.config.settings import WeightSettings
from verl_ext.weights.parcels import Pack, Parcel
from verl_ext.weights.shared_memory import move_to_shared_memory


class Sender:
    def __init__(self, settings: WeightSettings, pack: Pack, parameters: dict[str, nn.Parameter]) -> None:
        self._pack, self._dtype = pack, getattr(torch, settings.dtype)
        shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        self._buckets = buckets_of(shapes, settings.bucket_bytes // self._dtype.itemsize)
        self._shared = move_to_shared_memory(parameters, self._buckets) if settings.in_place else None
        self._parcels: dict[int, Parcel] = {}

    def send(self, version: int, shards: dict[str, Shard]) -> Parcel:
        if self._shared:
            return self._shared
        buckets = ({name: shards[name].values.to("cpu", self._dtype) for name in names} for names in self._buckets)
        self._parcels[version] = self._pack(buckets)
        return self._parcels[version]

    def sent(self, version: int, like: dict[str, Shard]) -> dict[str, Shard]:
        """This rank's shards of an earlier version, for a checkpoint."""
        buckets = self._parcels[version].buckets() if version in self._parcels else ()
        return {name: like[name]._replace(values=values) for bucket in buckets for name, values in bucket.items()}

    def withdraw(self, oldest_needed: int) -> None:
        self._parcels = {version: parcel for version, parcel in self._parcels.items() if version >= oldest_needed}

    def close(self) -> None:
        self._parcels.clear()
        if self._shared:
            self._shared.close()
