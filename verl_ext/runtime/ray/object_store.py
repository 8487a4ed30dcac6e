"""Weights on their way from the learner ranks to the engines.

Each rank puts its own shards in Ray's object store, in buckets, and an engine fetches and joins one bucket at a
time. That is shared memory within a node and a direct stream between nodes. The driver holds only references, and
the ranks take no part in a load, so an engine can load an earlier version while they train.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor

from verl_ext.checkpoint.shards import Shard, buckets_of
from verl_ext.config.plan import Plan
from verl_ext.weights.shared_memory import SharedWeights

Version = list[list[Any]]
"""For each bucket, one object reference a rank. A lone learner may give `[[SharedWeights]]` instead."""


def put_shards(shards: dict[str, Shard], plan: Plan) -> list[Any]:
    dtype = torch.float32 if plan.config.model.lora_rank else getattr(torch, plan.engine_dtype)
    most_numbers = plan.config.rollout.weight_bucket_mib * 2**20 // dtype.itemsize
    return [
        ray.put({name: _to_array(shards[name].values.to("cpu", dtype)) for name in names})
        for names in buckets_of({name: shard.shape for name, shard in shards.items()}, most_numbers)
    ]


def get_shards(references: list[Any]) -> dict[str, Tensor]:
    return {name: _to_tensor(array) for bucket in _fetch(references) for name, array in bucket.items()}


def whole_buckets(version: Version) -> Iterator[dict[str, Tensor]]:
    for references in version:
        if isinstance(references[0], SharedWeights):
            yield from references[0].buckets()
            continue
        pieces = _fetch(references)
        yield {
            name: _to_tensor(array if len(pieces) == 1 else np.concatenate([piece[name] for piece in pieces]))
            for name, array in pieces[0].items()
        }


def _fetch(references: list[Any]) -> list[dict[str, np.ndarray]]:
    """Callers are on threads of their own, where `ray.get` would wrongly warn of blocking the actor's event loop."""
    futures = [reference.future() for reference in references]
    return [future.result() for future in futures]


# Ray maps NumPy arrays without a copy. NumPy has no bfloat16, so those bits travel as int16.
def _to_array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _to_tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor
