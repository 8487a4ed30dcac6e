"""A learner's rank, its device mesh and its collectives."""

import math
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from verl_ext.config.settings import MeshSettings
from verl_ext.core.errors import RunError
from verl_ext.learner.expert_split import ExpertSplit
from verl_ext.learner.internals import clear_sharding_caches
from verl_ext.learner.sequence_split import SequenceSplit
from verl_ext.system.rendezvous import choose_interface, open_store

T = TypeVar("T")
_WAIT_AFTER_FAILED_PROBE = timedelta(seconds=120)
_NO_OBJECTION = "-"


class Ranks:
    """This process's place among the learners.

    `sharded` means that the models may be wrapped in FSDP, and then `join` must be called first. A single rank needs
    FSDP too on a GPU, to move the weights, and in bfloat16, to cast them, unless its kernels do that.
    """

    def __init__(self, settings: MeshSettings, rank: int = 0, gpu: int = 0) -> None:
        self.rank, self.count, self.shard_count = rank, settings.ranks, settings.shards
        self.device = torch.device("cuda", gpu) if settings.device == "cuda" else torch.device("cpu")
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        self.sharded = (
            self.count > 1 or settings.device == "cuda" or "bfloat16" in (settings.dtype, settings.model_dtype)
        )
        self.mesh: DeviceMesh | None = None
        self._timeout = timedelta(seconds=settings.timeout_s)
        self._store: Any = None
        self._votes = 0
        """How often `first_objection` has run, which gives each vote its own keys in the store."""
        self.split: SequenceSplit | None = None
        self._expert_ranks = settings.expert_ranks
        self.expert_split: ExpertSplit | None = None

    @property
    def owns_shard(self) -> bool:
        """True if this rank is in the first replica of the model, which alone saves and publishes weights."""
        return self.rank < self.shard_count

    @property
    def sequence_parallel_size(self) -> int:
        """The size of a sequence-parallel group.

        Its ranks get the same episodes, and count as one data-parallel rank.
        """
        return self.split.size if self.split else 1

    @property
    def data_rank(self) -> int:
        return self.rank // self.sequence_parallel_size

    @property
    def data_count(self) -> int:
        return self.count // self.sequence_parallel_size

    def listen(self, host: str) -> int:
        """Open the rendezvous and return its port."""
        self._store = open_store(host, self._timeout)
        return self._store.port

    def join(self, host: str, port: int) -> None:
        """Join the process group at rank 0's rendezvous, and build the mesh."""
        choose_interface(host)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        store = self._store = self._store or dist.TCPStore(host, port, is_master=False, timeout=self._timeout)
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.count, timeout=self._timeout)
        self.make_mesh()

    def make_mesh(self) -> None:
        if self.shard_count == self.count:
            self.mesh = init_device_mesh(self.device.type, (self.count,), mesh_dim_names=("shard",))
        else:
            shape = (self.count // self.shard_count, self.shard_count)
            self.mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("replica", "shard"))
        if (size := self._expert_ranks) > 1:
            replicas = self.count // self.shard_count
            names = ("replica", "shard", "expert")
            mesh = init_device_mesh(self.device.type, (replicas, self.shard_count // size, size), mesh_dim_names=names)
            same_experts = mesh["replica", "shard"] if replicas > 1 else mesh["shard"]
            group = mesh.get_group("expert")
            self.expert_split = ExpertSplit(group, size, self.rank % size, self.shard_count, same_experts)

    @property
    def shard_group(self) -> Any:
        """The process group that holds one copy of the model with this rank, or None if nothing is sharded."""
        return self.mesh.get_group("shard") if self.mesh is not None and self.shard_count > 1 else None

    def split_sequences(self, size: int) -> None:
        group, _ = dist.new_subgroups(size, timeout=self._timeout)
        self.split = SequenceSplit(group, size, self.rank % size)

    def first_objection(self, reason: str | None) -> str | None:
        """Return the first reason that any rank gives to reject a fast path, on every rank.

        This goes through the rendezvous store, because a rank may have failed in the middle of a collective.
        """
        if self.count == 1 or not self._store:
            return reason
        self._votes += 1
        keys = [f"objection/{self._votes}/{rank}" for rank in range(self.count)]
        self._store.set(keys[self.rank], reason or _NO_OBJECTION)
        # After a failure here, the other ranks may be stuck in a collective, so do not wait the full time for them.
        timeout = min(_WAIT_AFTER_FAILED_PROBE, self._timeout) if reason else self._timeout
        try:
            self._store.wait(keys, timeout)
        except dist.DistError:
            raise RunError(
                f"The learner ranks did not all end their probe of the model. On rank {self.rank}, "
                f"{reason or 'it went well'}. Check that all nodes have the same packages and drivers."
            ) from None
        votes = (vote.decode() for vote in self._store.multi_get(keys))
        return next((vote for vote in votes if vote != _NO_OBJECTION), None)

    def leave(self) -> None:
        if self.mesh is not None:
            dist.destroy_process_group()
            # A cached mesh keeps its process group alive. A fork from another thread, as when Ray starts, would free it
            # in the child, and crash there on joining gloo's threads.
            clear_sharding_caches()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_data(self, value: T) -> list[T]:
        """Return one value for each data-parallel rank. Use it for values that follow from a rank's episodes."""
        return self.gather(value)[:: self.sequence_parallel_size]

    def local_rows(self, rows: int) -> range:
        """Return this rank's part of a tensor's first dimension, as FSDP cuts it."""
        size = math.ceil(rows / self.shard_count)
        shard = self.rank % self.shard_count
        start = min(shard * size, rows)
        return range(start, min(start + size, rows))
