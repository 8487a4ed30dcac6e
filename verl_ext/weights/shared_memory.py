"""Weights that the engines read where the learner keeps them, which saves a copy of the model and the time to make it.

Only the current version exists, so the engines must never load while the learner trains.
"""

import logging
import mmap
import os
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from verl_ext.checkpoint.shards import buckets_of
from verl_ext.config.plan import Plan

logger = logging.getLogger(__name__)
warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # we only read them
_ALIGNMENT = 64  # as torch's allocator has it; kernels may round by it


@dataclass(frozen=True)
class SharedWeights:
    """A nameless file of float32 tensors. Unlike one in /dev/shm, it has no size limit and cannot be left behind."""

    path: Path
    layouts: list[dict[str, tuple[int, tuple[int, ...]]]]
    """For each bucket, its tensors' offsets in bytes and their shapes."""

    def buckets(self, writable: bool = False) -> list[dict[str, Tensor]]:
        with self.path.open("r+b" if writable else "rb") as file:
            access = mmap.PROT_READ | mmap.PROT_WRITE * writable
            memory = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE * (not writable), access)
        return [
            {name: torch.from_numpy(np.ndarray(shape, np.float32, memory, at)) for name, (at, shape) in layout.items()}
            for layout in self.layouts
        ]


def can_share(plan: Plan, nodes: int) -> bool:
    trainer = plan.config.trainer
    takes_turns = not trainer.max_staleness and trainer.schedule != "free"
    is_whole = plan.device == "cpu" and plan.num_learners == 1 and plan.engine_dtype == "float32"
    return takes_turns and is_whole and nodes == 1 and hasattr(os, "memfd_create")


def share(parameters: dict[str, nn.Parameter], plan: Plan, lifetime: ExitStack) -> SharedWeights | None:
    """Move the parameters to where others can read them until `lifetime` closes, if the system allows it."""
    shapes, size = {name: tuple(parameter.shape) for name, parameter in parameters.items()}, 0
    offsets = {}
    for name, parameter in parameters.items():
        offsets[name], size = size, size + parameter.nbytes + -parameter.nbytes % _ALIGNMENT
    names = buckets_of(shapes, plan.config.rollout.weight_bucket_mib * 2**20 // torch.float32.itemsize)
    layouts = [{name: (offsets[name], shapes[name]) for name in bucket} for bucket in names]
    try:
        lifetime.callback(os.close, descriptor := os.memfd_create("weights"))
        os.ftruncate(descriptor, size)
        shared = SharedWeights(Path(f"/proc/{os.getpid()}/fd/{descriptor}"), layouts)
        if shared.path.parent.stat().st_uid != os.getuid():  # as when Python has been given capabilities
            return None
        places = shared.buckets(writable=True)
    except OSError as error:  # as under `ulimit -f`
        logger.debug("Weights go through the object store, since they cannot be shared: %s", error)
        return None
    for name, place in (entry for bucket in places for entry in bucket.items()):
        parameters[name].data = place.copy_(parameters[name].data)
    return shared
