"""Keeping a CPU learner's parameters in shared memory, so that publishing a version copies nothing.

The learner trains on this memory. To load a version, an engine maps the memory and copies from it into its own weights.
Only the current version exists, so the engines must never load while the learner trains.
"""

import logging
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from verl_ext.weights.shards import round_up

logger = logging.getLogger(__name__)
_ALIGNMENT_BYTES = 64  # the same as in torch's allocator, because a kernel's rounding may depend on alignment


@dataclass(frozen=True)
class SharedWeights:
    """The `WeightShards` of a learner whose parameters, all float32, live in a memfd (an anonymous file in memory).

    Unlike a file in /dev/shm, a memfd has no size limit and cannot be left behind.
    """

    owner_pid: int
    descriptor: int
    """The memfd's file descriptor in the owner's process. Other processes open it through /proc."""
    places: list[dict[str, tuple[int, tuple[int, ...]]]]
    """For each bucket, its tensors' offsets in bytes and their shapes."""

    def buckets(self, writable: bool = False) -> Iterator[dict[str, Tensor]]:
        """Map the memory, and yield each bucket's tensors as views of it."""
        if writable:
            mode, flags, protection = "r+b", mmap.MAP_SHARED, mmap.PROT_READ | mmap.PROT_WRITE
        else:  # an engine reads every page, so map them all at once
            mode, flags, protection = "rb", mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ
        with Path(f"/proc/{self.owner_pid}/fd/{self.descriptor}").open(mode) as file:
            memory = mmap.mmap(file.fileno(), length=0, flags=flags, prot=protection)  # 0 is the whole file
        for bucket in self.places:
            # `from_numpy` and `frombuffer` warn about read-only memory, and `from_dlpack` does not.
            yield {
                name: torch.from_dlpack(np.ndarray(shape, np.float32, memory, offset))
                for name, (offset, shape) in bucket.items()
            }

    def close(self) -> None:
        """Close the memfd. Only the process that created it may call this."""
        os.close(self.descriptor)


def move_to_shared_memory(parameters: dict[str, nn.Parameter], buckets: list[list[str]]) -> SharedWeights | None:
    """Move the parameters' storage into shared memory. `buckets` lists the names in each bucket.

    Return None, with nothing moved, if a parameter is not float32, if FSDP manages it, or if the system refuses.
    """
    if any(parameter.dtype != torch.float32 or isinstance(parameter, DTensor) for parameter in parameters.values()):
        return None
    if not hasattr(os, "memfd_create"):
        return None
    # If the Python executable has Linux capabilities (setcap), root owns this folder and the engines cannot open it.
    if Path("/proc/self/fd").stat().st_uid != os.getuid():
        return None
    places, total_bytes = {}, 0
    for name, parameter in parameters.items():
        places[name] = total_bytes, tuple(parameter.shape)
        total_bytes += round_up(parameter.nbytes, _ALIGNMENT_BYTES)
    try:
        descriptor = os.memfd_create("weights")
    except OSError as error:  # for example under a seccomp filter
        logger.debug("Weights are copied, since they cannot be shared: %s", error)
        return None
    shared = SharedWeights(os.getpid(), descriptor, [{name: places[name] for name in names} for names in buckets])
    try:
        os.ftruncate(descriptor, total_bytes)
        views = {name: view for bucket in shared.buckets(writable=True) for name, view in bucket.items()}
    except OSError as error:  # for example under `ulimit -f`
        logger.debug("Weights are copied, since they cannot be shared: %s", error)
        shared.close()
        return None
    for name, view in views.items():
        parameters[name].data = view.copy_(parameters[name].data)
    return shared
