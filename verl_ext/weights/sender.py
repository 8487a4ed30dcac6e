"""A learner rank's end of the weight channel."""

from typing import Any

import torch
from torch import nn

from verl_ext.checkpoint.shards import Shard, buckets_of
from verl_ext.config.settings import WeightSettings
from verl_ext.kernels.rounding import round_stochastically
from verl_ext.weights.broadcast import Broadcaster, Layout
from verl_ext.weights.pair_groups import Rendezvous
from verl_ext.weights.shards import CopiedShards, StoreShards, UncopiedShards, WeightShards
from verl_ext.weights.shared_memory import move_to_shared_memory


class Sender:
    """Keeps a learner rank's shards of each published version, and serves them by the configured transport."""

    def __init__(
        self,
        settings: WeightSettings,
        store_shards: StoreShards,
        parameters: dict[str, nn.Parameter],
        shapes: dict[str, tuple[int, ...]],
        group: Any,
        device: torch.device,
    ) -> None:
        """`shapes` are those of the whole tensors.

        `group` is the process group over which one copy of the model is sharded, or None for a single rank.
        """
        self._settings, self._store_shards = settings, store_shards
        self._dtype = getattr(torch, settings.dtype)
        self._rounds = settings.rounds_stochastically and self._dtype == torch.bfloat16
        self._buckets = buckets_of(shapes, settings.bucket_bytes // self._dtype.itemsize)
        self._shared = move_to_shared_memory(parameters, self._buckets) if settings.in_place else None
        self._versions: dict[int, WeightShards] = {}
        by_bucket = [{name: shapes[name] for name in names} for names in self._buckets]
        self.layout = Layout.of(by_bucket, self._dtype, group.size() if group else 1)
        self._broadcaster = Broadcaster(self.layout, group, device)

    def publish(self, version: int, shards: dict[str, Shard]) -> WeightShards | None:
        """Publish a version. Return the shards for an engine to fetch, or None if the version will be broadcast."""
        if self._shared:
            return self._shared
        live = [{name: shards[name].values for name in names} for names in self._buckets]
        converted = ({name: self._convert(shards[name]) for name in names} for names in self._buckets)
        if self._settings.transfer == "broadcast":
            # If training and generation take turns, the weights stay as they are until the broadcast is over.
            needs_copy = not self._settings.takes_turns or self._rounds
            self._versions[version] = CopiedShards(converted) if needs_copy else UncopiedShards(live)
            return None
        self._versions[version] = self._store_shards(converted)
        return self._versions[version]

    def broadcast(self, version: int, peers: list[Rendezvous]) -> None:
        self._broadcaster.send(self._versions[version].buckets(), peers)

    def published_shards(self, version: int, like: dict[str, Shard]) -> dict[str, Shard]:
        """Return this rank's shards of a published version, for a checkpoint, or {} if the version is not kept.

        `like` holds the current shards, which tell where each shard lies in its whole tensor.
        """
        buckets = self._versions[version].buckets() if version in self._versions else ()
        return {name: like[name]._replace(values=values.cpu()) for bucket in buckets for name, values in bucket.items()}

    def withdraw(self, oldest_needed: int) -> None:
        self._versions = {version: shards for version, shards in self._versions.items() if version >= oldest_needed}

    def close(self) -> None:
        self._versions.clear()
        self._broadcaster.close()
        if self._shared:
            self._shared.close()

    def _convert(self, shard: Shard) -> torch.Tensor:
        if self._rounds:
            return round_stochastically(shard.values, self._dtype, shard.first_row)
        return shard.values.to(self._dtype)
