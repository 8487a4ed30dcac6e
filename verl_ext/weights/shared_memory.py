"""Weights that the engines read where the learner keeps them, which saves a copy of the model and the time to make it.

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
_ALIGNMENT = 64  # as torch's allocator has it; kernels may round by it


@dataclass(frozen=True)
class SharedWeights:
    """A nameless file of float32 tensors. Unlike one in /dev/shm, it has no size limit and cannot be left behind."""

    path: Path
    places: list[dict[str, tuple[int, tuple[int, ...]]]]
    """For each bucket, its tensors' offsets in bytes and their shapes."""

    def buckets(self, writable: bool = False) -> Iterator[dict[str, Tensor]]:
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        with self.path.open("r+b" if writable else "rb") as file:
            memory = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | (0 if writable else mmap.MAP_POPULATE), access)
        for own in self.places:
            yield {
                name: torch.from_dlpack(np.ndarray(shape, np.float32, memory, at)) for name, (at, shape) in own.items()
            }

    def close(self) -> None:
        """For the process that made it."""
        os.close(int(self.path.name))


def move_to_shared_memory(parameters: dict[str, nn.Parameter], buckets: list[list[str]]) -> SharedWeights | None:
    """Put the parameters where others can read them, if the system allows it."""
    if not hasattr(os, "memfd_create") or Path("/proc/self/fd").stat().st_uid != os.getuid():
        return None  # the second, as when Python has been given capabilities
    places, size = {}, 0
    for name, parameter in parameters.items():
        places[name], size = (size, tuple(parameter.shape)), size + parameter.nbytes + -parameter.nbytes % _ALIGNMENT
    descriptor = os.memfd_create("weights")
    shared = SharedWeights(
        Path(f"/proc/{os.getpid()}/fd/{descriptor}"), [{n: places[n] for n in own} for own in buckets]
    )
    try:
        os.ftruncate(descriptor, size)
        homes = {name: home for bucket in shared.buckets(writable=True) for name, home in bucket.items()}
    except OSError as error:  # as under `ulimit -f`
        logger.debug("Weights are copied, since they cannot be shared: %s", error)
        shared.close()
        return None
    for name, home in homes.items():
        parameters[name].data = home.copy_(parameters[name].data)
    return shared
