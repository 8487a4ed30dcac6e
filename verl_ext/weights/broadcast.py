"""Weights that never leave the devices. The ranks gather a bucket, and each sends it on to the engines that it serves.

While one bucket travels the next is gathered, and while the engine loads one the next arrives.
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
from verl_ext.weights.links import ENGINE, LEARNER, Link, Route, Wait, open_link
from verl_ext.weights.parcels import Bucket

logger = logging.getLogger(__name__)
_ALIGNMENT = 64


@dataclass(frozen=True)
class Layout:
    """Where the tensors lie in each bucket's bytes. Each has room for equal shards from all ranks."""

    dtype: torch.dtype
    buckets: list[dict[str, tuple[slice, tuple[int, ...]]]]
    sizes: list[int]

    @classmethod
    def of(cls, shapes: list[dict[str, tuple[int, ...]]], dtype: torch.dtype, shards: int) -> "Layout":
        layout = cls(dtype, [], [])
        for bucket in shapes:
            places, size = {}, 0
            for name, shape in bucket.items():
                room = -(-shape[0] // shards) * shards * math.prod(shape[1:]) * dtype.itemsize
                places[name], size = (slice(size, size + room), shape), size + room + -room % _ALIGNMENT
            layout.buckets.append(places)
            layout.sizes.append(size)
        return layout

    def tensors(self, number: int, flat: Tensor) -> Bucket:
        places = self.buckets[number].items()
        return {name: flat[room].view(self.dtype)[: math.prod(shape)].view(shape) for name, (room, shape) in places}


class Broadcaster:
    """A learner rank's end. `send` is a collective, and goes on for the others if an engine is lost."""

    def __init__(self, layout: Layout, group: Any, device: torch.device) -> None:
        self._layout, self._group, self._device, self._links = layout, group, device, dict[Route, Link]()

    def send(self, shards: Iterable[Bucket], routes: list[Route]) -> None:
        for route in routes:
            with self._dropping_if_lost(route):
                self._links[route] = self._links.get(route) or open_link(route, LEARNER, self._device)
                self._links[route].begin(max(self._layout.sizes))
        travelling: dict[Route, Wait] = {}
        for number, bucket in enumerate(shards):
            flat = self._gather(number, bucket)
            self._finish(travelling)
            for route in filter(self._links.__contains__, routes):
                with self._dropping_if_lost(route):
                    travelling[route] = self._links[route].send(flat)
        self._finish(travelling)
        self._finish({route: self._links[route].end for route in routes if route in self._links})

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _gather(self, number: int, bucket: Bucket) -> Tensor:
        flat = torch.zeros(self._layout.sizes[number], dtype=torch.uint8, device=self._device)
        for name, (room, _) in self._layout.buckets[number].items():
            whole = flat[room]
            own = whole.new_zeros(len(whole) // self._group.size()) if self._group else whole
            own.view(self._layout.dtype)[: bucket[name].numel()] = bucket[name].flatten()
            if self._group:
                dist.all_gather_into_tensor(whole, own, self._group)
        return flat

    def _finish(self, travelling: dict[Route, Wait]) -> None:
        while travelling:
            route, wait = travelling.popitem()
            with self._dropping_if_lost(route):
                wait()

    @contextmanager
    def _dropping_if_lost(self, route: Route) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # the engine's end fails too, and the driver replaces it
            logger.warning("Weights did not reach an engine: %s", str(error).partition("\n")[0])
            if link := self._links.pop(route, None):
                link.close()


@dataclass(frozen=True)
class Transmission:
    """What an engine is told of a version that is about to be sent."""

    route: Route
    layout: Layout


class Listener:
    """An engine's end."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._links = device, dict[Route, Link]()

    def buckets(self, transmission: Transmission) -> Iterator[Bucket]:
        route, layout = transmission.route, transmission.layout
        try:
            link = self._links[route] = self._links.get(route) or open_link(route, ENGINE, self._device)
            link.begin(max(layout.sizes))
            coming = link.receive(layout.sizes[0])
            for number, following in enumerate([*layout.sizes[1:], None]):
                flat, wait = coming
                wait()
                if following is None:
                    link.end()
                else:
                    coming = link.receive(following)
                yield layout.tensors(number, flat)
        except RuntimeError as error:
            raise WorkerLost(f"The weights' link from the learners failed: {str(error).splitlines()[0]}") from None

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()
