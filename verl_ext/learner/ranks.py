"""This learner's place among the others."""

import os
import socket
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from verl_ext.config.settings import MeshSettings

T = TypeVar("T")


class Ranks:
    """One rank in float32 on CPU needs no process group; anything else calls `join`."""

    def __init__(self, settings: MeshSettings, rank: int = 0, gpu: int = 0) -> None:
        self.rank, self.count, self.shard_count = rank, settings.ranks, settings.shards
        self.device = torch.device("cuda", gpu) if settings.device == "cuda" else torch.device("cpu")
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        self.sharded = (
            self.count > 1 or settings.device == "cuda" or "bfloat16" in (settings.dtype, settings.master_dtype)
        )
        self.mesh: DeviceMesh | None = None
        self._timeout = timedelta(seconds=settings.timeout_s)
        self._store: Any = None

    @property
    def owns_shard(self) -> bool:
        """Whether this rank is in the first replica, which speaks for all in saving and publishing."""
        return self.rank < self.shard_count

    def listen(self, host: str) -> int:
        """Open the rendezvous and return its port. Left to itself, torch would listen on every interface."""
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, self.count, True, self._timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, host: str, port: int) -> None:
        if host.startswith("127."):
            loopback = socket.if_indextoname(1)
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        store = self._store or dist.TCPStore(host, port, self.count, False, self._timeout)
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.count, timeout=self._timeout)
        if self.shard_count == self.count:
            self.mesh = init_device_mesh(self.device.type, (self.count,), mesh_dim_names=("shard",))
        else:
            shape = (self.count // self.shard_count, self.shard_count)
            self.mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("replica", "shard"))

    def leave(self) -> None:
        if self.mesh is not None:
            dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def own_rows(self, rows: int) -> range:
        """This rank's part of a tensor's first dimension, as FSDP cuts it."""
        size = -(-rows // self.shard_count)
        start = min(self.rank % self.shard_count * size, rows)
        return range(start, min(start + size, rows))
