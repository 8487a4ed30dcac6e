"""Weights on their way from the learner ranks to the engines.

Each rank packs its own shards, in buckets, and an engine fetches and joins one bucket at a time. The driver holds only
the parcels' addresses, and the ranks take no part in a load, so an engine can load an earlier version while they train.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

Bucket = dict[str, Tensor]


class Parcel(Protocol):
    """One rank's shards of one version. A transport is a kind of parcel, and a function that packs one.

    >>> next(CopiedParcel([{"weight": torch.ones(2)}]).buckets())
    {'weight': tensor([1., 1.])}
    """

    def buckets(self) -> Iterator[Bucket]: ...


Pack = Callable[[Iterable[Bucket]], Parcel]


class HeldParcel:
    """The tensors themselves, which must not change while it is in use."""

    def __init__(self, buckets: Iterable[Bucket]) -> None:
        self._buckets = list(buckets)

    def buckets(self) -> Iterator[Bucket]:
        return iter(self._buckets)


class CopiedParcel(HeldParcel):
    """It stays in the learner's process, and on its device."""

    def __init__(self, buckets: Iterable[Bucket]) -> None:
        super().__init__({name: tensor.clone() for name, tensor in bucket.items()} for bucket in buckets)


def whole_buckets(parcels: list[Parcel]) -> Iterator[Bucket]:
    for parts in zip(*(parcel.buckets() for parcel in parcels), strict=True):
        yield parts[0] if len(parts) == 1 else {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
