"""Weights in Ray's object store, which is shared memory within a node and a direct stream between nodes."""

from collections.abc import Iterable, Iterator

import numpy as np
import ray
import torch
from torch import Tensor

from verl_ext.weights.shards import Bucket


class ObjectStoreShards:
    """One learner rank's shards of a weight version, put in the object store bucket by bucket."""

    def __init__(self, buckets: Iterable[Bucket]) -> None:
        self._references = [ray.put({name: _to_array(tensor) for name, tensor in bucket.items()}) for bucket in buckets]

    def buckets(self) -> Iterator[Bucket]:
        """Yield the buckets in order. Each is fetched while the one before it is in use."""
        # Futures, because `ray.get` would wrongly warn that it blocks the event loop.
        fetches = (reference.future() for reference in self._references)
        next_fetch = next(fetches, None)
        while next_fetch:
            fetch = next_fetch
            next_fetch = next(fetches, None)
            yield {name: _to_tensor(array) for name, array in fetch.result().items()}


# Ray maps NumPy arrays without a copy. NumPy has no bfloat16, so those bits travel as int16.
def _to_array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def _to_tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_dlpack(array)  # from_numpy warns of an array that is read-only
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor
