"""Sending weights from the learners' devices straight to the engines' devices.

The ranks all-gather one bucket of tensors at a time, and each rank sends it to the engines that it serves. The stages
overlap: the next bucket is gathered while one is sent, and arrives while the engine loads the one before.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_ext.core.errors import WorkerLost
from verl_ext.weights.pair_groups import ENGINE, LEARNER, PairGroup, Rendezvous, Wait, open_pair_group
from verl_ext.weights.shards import Bucket, round_up

logger = logging.getLogger(__name__)
_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class Layout:
    """Where each tensor lies in the flat bytes of its bucket. Both ends of a broadcast use the same layout."""

    dtype: torch.dtype
    buckets: list[dict[str, tuple[slice, tuple[int, ...]]]]
    """For each bucket, the byte range and the shape of each tensor, by name."""
    sizes: list[int]
    """The size of each bucket in bytes."""

    @classmethod
    def of(cls, shapes: list[dict[str, tuple[int, ...]]], dtype: torch.dtype, shards: int) -> "Layout":
        """Lay out the buckets. A tensor's rows are padded to a multiple of `shards`, as an all-gather needs."""
        layout = cls(dtype, [], [])
        for bucket in shapes:
            ranges, size = {}, 0
            for name, shape in bucket.items():
                padded_bytes = round_up(shape[0], shards) * math.prod(shape[1:]) * dtype.itemsize
                ranges[name] = slice(size, size + padded_bytes), shape
                size += round_up(padded_bytes, _ALIGNMENT_BYTES)
            layout.buckets.append(ranges)
            layout.sizes.append(size)
        return layout

    def tensors(self, number: int, flat: Tensor) -> Bucket:
        """Return the tensors of bucket `number` as views of its bytes."""
        ranges = self.buckets[number].items()
        return {
            name: flat[byte_range].view(self.dtype)[: math.prod(shape)].view(shape)
            for name, (byte_range, shape) in ranges
        }


class Broadcaster:
    """A learner rank's end of the broadcast."""

    def __init__(self, layout: Layout, group: Any, device: torch.device) -> None:
        """`group` is the process group over which the weights are sharded, or None for a single rank."""
        self._layout, self._group, self._device = layout, group, device
        self._pairs: dict[Rendezvous, PairGroup] = {}

    def send(self, shards: Iterable[Bucket], peers: list[Rendezvous]) -> None:
        """Gather the ranks' shards, and send the full tensors to this rank's engines.

        This is a collective, so every rank calls it. If an engine is lost, sending goes on for the others.
        """
        for peer in peers:
            with self._dropping_if_lost(peer):
                self._pairs[peer] = self._pairs.get(peer) or open_pair_group(peer, LEARNER, self._device)
                self._pairs[peer].begin(max(self._layout.sizes))
        in_flight: dict[Rendezvous, Wait] = {}
        for number, bucket in enumerate(shards):
            flat = self._gather(number, bucket)
            self._wait_for(in_flight)
            for peer in peers:
                if peer in self._pairs:  # not lost so far
                    with self._dropping_if_lost(peer):
                        in_flight[peer] = self._pairs[peer].send(flat)
        self._wait_for(in_flight)
        self._wait_for({peer: self._pairs[peer].end for peer in peers if peer in self._pairs})

    def close(self) -> None:
        while self._pairs:
            self._pairs.popitem()[1].close()

    def _gather(self, number: int, bucket: Bucket) -> Tensor:
        """All-gather this rank's shards of bucket `number` with the other ranks'. Return the whole bucket's bytes."""
        flat = torch.zeros(self._layout.sizes[number], dtype=torch.uint8, device=self._device)
        for name, (byte_range, _) in self._layout.buckets[number].items():
            gathered = flat[byte_range]
            shard = gathered.new_zeros(len(gathered) // self._group.size()) if self._group else gathered
            shard.view(self._layout.dtype)[: bucket[name].numel()] = bucket[name].flatten()
            if self._group:
                dist.all_gather_into_tensor(gathered, shard, self._group)
        return flat

    def _wait_for(self, in_flight: dict[Rendezvous, Wait]) -> None:
        while in_flight:
            peer, wait = in_flight.popitem()
            with self._dropping_if_lost(peer):
                wait()

    @contextmanager
    def _dropping_if_lost(self, peer: Rendezvous) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # the engine's end fails too, and the driver then replaces the engine
            logger.warning("Weights did not reach an engine: %s", str(error).partition("\n")[0])
            if pair := self._pairs.pop(peer, None):
                pair.close()


@dataclass(frozen=True)
class Transmission:
    """What the driver tells an engine about a broadcast that is about to start: where to connect, and the layout."""

    rendezvous: Rendezvous
    layout: Layout


class Listener:
    """An engine's end of the broadcast."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pairs: dict[Rendezvous, PairGroup] = {}

    def buckets(self, transmission: Transmission) -> Iterator[Bucket]:
        """Yield each bucket as it arrives, while the next is being received. A failure raises `WorkerLost`."""
        peer, layout = transmission.rendezvous, transmission.layout
        try:
            pair = self._pairs[peer] = self._pairs.get(peer) or open_pair_group(peer, ENGINE, self._device)
            pair.begin(max(layout.sizes))
            incoming = pair.receive(layout.sizes[0])
            for number, next_size in enumerate([*layout.sizes[1:], None]):
                flat, wait = incoming
                wait()
                if next_size is None:
                    pair.end()
                else:
                    incoming = pair.receive(next_size)
                yield layout.tensors(number, flat)
        except RuntimeError as error:
            raise WorkerLost(f"The weight broadcast from the learners failed: {str(error).splitlines()[0]}") from None

    def close(self) -> None:
        while self._pairs:
            self._pairs.popitem()[1].close()
