"""The shards of one weight version, as the learner ranks hand them to the engines.

A shard is one rank's rows of a tensor. Each rank packs its shards in buckets, and an engine fetches and joins one
bucket at a time. The driver holds only references to the buckets. The ranks take no part in a load, so an engine can
load an earlier version while they train.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

Bucket = dict[str, Tensor]
"""A group of tensors, by name, that is transferred as a unit. Its size bounds the memory that a transfer needs."""


class WeightShards(Protocol):
    """One rank's shards of one version. To add a transport, write such a class and a function that makes one.

    >>> next(CopiedShards([{"weight": torch.ones(2)}]).buckets())
    {'weight': tensor([1., 1.])}
    """

    def buckets(self) -> Iterator[Bucket]: ...


StoreShards = Callable[[Iterable[Bucket]], WeightShards]
"""Stores a rank's buckets where an engine can fetch them."""


class UncopiedShards:
    """Shards that refer to the given tensors without a copy, so those must not change while they are in use."""

    def __init__(self, buckets: Iterable[Bucket]) -> None:
        self._buckets = list(buckets)

    def buckets(self) -> Iterator[Bucket]:
        return iter(self._buckets)


class CopiedShards(UncopiedShards):
    """A copy of the shards that stays in the learner's process and on its device."""

    def __init__(self, buckets: Iterable[Bucket]) -> None:
        super().__init__({name: tensor.clone() for name, tensor in bucket.items()} for bucket in buckets)


def whole_buckets(by_rank: list[WeightShards]) -> Iterator[Bucket]:
    """Yield buckets of full tensors, by concatenating the shards of all ranks."""
    for parts in zip(*(shards.buckets() for shards in by_rank), strict=True):
        if len(parts) == 1:
            yield parts[0]
        else:
            yield {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple
