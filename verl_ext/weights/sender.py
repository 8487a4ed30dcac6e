"""A learner rank's end of the weight channel."""

from typing import Any

import torch
from torch import nn

from verl_ext.checkpoint.shards import Shard, buckets_of
from verl_ext.config.settings import WeightSettings
from verl_ext.weights.broadcast import Broadcaster, Layout
from verl_ext.weights.links import Route
from verl_ext.weights.parcels import CopiedParcel, HeldParcel, Pack, Parcel
from verl_ext.weights.shared_memory import move_to_shared_memory


class Sender:
    def __init__(
        self,
        settings: WeightSettings,
        pack: Pack,
        parameters: dict[str, nn.Parameter],
        group: Any,
        device: torch.device,
    ) -> None:
        """`group` has the ranks that hold one copy of the model with this one."""
        self._settings, self._pack, self._dtype = settings, pack, getattr(torch, settings.dtype)
        shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        self._buckets = buckets_of(shapes, settings.bucket_bytes // self._dtype.itemsize)
        self._shared = move_to_shared_memory(parameters, self._buckets) if settings.in_place else None
        self._parcels: dict[int, Parcel] = {}
        by_bucket = [{name: shapes[name] for name in names} for names in self._buckets]
        self.layout = Layout.of(by_bucket, self._dtype, group.size() if group else 1)
        self._broadcaster = Broadcaster(self.layout, group, device)

    def offer(self, version: int, shards: dict[str, Shard]) -> Parcel | None:
        """Return what an engine fetches it by, unless it is to be broadcast."""
        if self._shared:
            return self._shared
        live = [{name: shards[name].values for name in names} for names in self._buckets]
        converted = ({name: values.to(self._dtype) for name, values in bucket.items()} for bucket in live)
        if self._settings.transfer == "broadcast":
            self._parcels[version] = HeldParcel(live) if self._settings.takes_turns else CopiedParcel(converted)
            return None
        self._parcels[version] = self._pack(converted)
        return self._parcels[version]

    def broadcast(self, version: int, routes: list[Route]) -> None:
        self._broadcaster.send(self._parcels[version].buckets(), routes)

    def sent(self, version: int, like: dict[str, Shard]) -> dict[str, Shard]:
        """This rank's shards of an earlier version, for a checkpoint."""
        buckets = self._parcels[version].buckets() if version in self._parcels else ()
        return {name: like[name]._replace(values=values.cpu()) for bucket in buckets for name, values in bucket.items()}

    def withdraw(self, oldest_needed: int) -> None:
        self._parcels = {version: parcel for version, parcel in self._parcels.items() if version >= oldest_needed}

    def close(self) -> None:
        self._parcels.clear()
        self._broadcaster.close()
        if self._shared:
            self._shared.close()
