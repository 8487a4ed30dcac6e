"""Weights in shared memory, which the engines read in place. That saves a copy of the model and the time to make it.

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

logger = logging.getLogger(__name__)
_ALIGNMENT = 64  # the same as in torch's allocator, because a kernel's rounding may depend on alignment


@dataclass(frozen=True)
class SharedWeights:
    """The learner's float32 parameters in a memfd. Unlike a file in /dev/shm, it has no size limit and cannot leak."""

    path: Path
    places: list[dict[str, tuple[int, tuple[int, ...]]]]
    """For each bucket, its tensors' offsets in bytes and their shapes."""

    def buckets(self, writable: bool = False) -> Iterator[dict[str, Tensor]]:
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        with self.path.open("r+b" if writable else "rb") as file:
            memory = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | (0 if writable else mmap.MAP_POPULATE), access)
        for bucket in self.places:
            yield {
                name: torch.from_dlpack(np.ndarray(shape, np.float32, memory, offset))
                for name, (offset, shape) in bucket.items()
            }

    def close(self) -> None:
        """Close the memfd. Only the process that created it may call this."""
        os.close(int(self.path.name))


def move_to_shared_memory(parameters: dict[str, nn.Parameter], buckets: list[list[str]]) -> SharedWeights | None:
    """Move the parameters' storage into shared memory. `buckets` lists the names in each bucket.

    Return None, with nothing moved, if a parameter is not float32 or the system refuses.
    """
    if any(parameter.dtype != torch.float32 for parameter in parameters.values()):
        return None
    if not hasattr(os, "memfd_create") or Path("/proc/self/fd").stat().st_uid != os.getuid():
        return None  # root owns /proc/self/fd if Python has capabilities, and then the engines cannot open it
    places, size = {}, 0
    for name, parameter in parameters.items():
        places[name], size = (size, tuple(parameter.shape)), size + parameter.nbytes + -parameter.nbytes % _ALIGNMENT
    try:
        descriptor = os.memfd_create("weights")
    except OSError as error:  # for example under a seccomp filter
        logger.debug("Weights are copied, since they cannot be shared: %s", error)
        return None
    shared = SharedWeights(
        Path(f"/proc/{os.getpid()}/fd/{descriptor}"), [{name: places[name] for name in names} for names in buckets]
    )
    try:
        os.ftruncate(descriptor, size)
        views = {name: view for bucket in shared.buckets(writable=True) for name, view in bucket.items()}
    except OSError as error:  # for example under `ulimit -f`
        logger.debug("Weights are copied, since they cannot be shared: %s", error)
        shared.close()
        return None
    for name, view in views.items():
        parameters[name].data = view.copy_(parameters[name].data)
    return shared
