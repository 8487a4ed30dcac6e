"""The process group of one learner rank and one engine, over which buckets of weights go from device to device.

Each pair has its own group, so the loss of one engine disturbs no other, and its replacement just forms a new group.
The bytes go through NCCL between two GPUs, through gloo between CPUs, and through a shared buffer within one GPU.
"""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from verl_ext.system.rendezvous import choose_interface
from verl_ext.system.variables import variables_set
from verl_ext.weights.internals import nccl_options, set_allocator_settings

LEARNER, ENGINE = 0, 1
"""The ranks of the two ends within their group."""
_GROUP_SIZE = 2
_CONNECT_TIMEOUT = timedelta(seconds=120)
Wait = Callable[[], object]
"""Blocks until a transfer has ended."""


@dataclass(frozen=True)
class Rendezvous:
    """Where a learner rank and an engine meet to form their group: a name within the TCP store at `host:port`."""

    name: str
    host: str
    port: int
    shares_device: bool
    """Whether both ends are on the same GPU."""
    timeout_s: float


def device_identity(device: torch.device) -> str | None:
    """Return the UUID of a GPU, which unlike its index is the same in every process. A CPU has none."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def open_pair_group(rendezvous: Rendezvous, end: int, device: torch.device) -> "PairGroup":
    """Join the group as `LEARNER` or `ENGINE`. This blocks until the other end has joined."""
    if rendezvous.shares_device:
        return SameDevicePairGroup(rendezvous, end, device)
    return PairGroup(rendezvous, end, device)


def open_nccl_group(store: dist.Store, end: int, timeout: timedelta) -> Any:
    """Return an NCCL group whose failures raise in `wait`.

    By default a watchdog thread would end the whole process. A group reads this variable only as it is made, so the
    learners' own groups keep their watchdogs.
    """
    with variables_set({"TORCH_NCCL_BLOCKING_WAIT": "1"}):
        return dist.ProcessGroupNCCL(store, end, _GROUP_SIZE, nccl_options(timeout))


class PairGroup:
    """One end of the connection between a learner rank and an engine.

    For each version, both ends call `begin`, then `send` or `receive` for each bucket, then `end`. A failure raises
    `RuntimeError`. Signals always go through gloo, and the weights through NCCL where there are two GPUs.
    """

    def __init__(self, rendezvous: Rendezvous, end: int, device: torch.device) -> None:
        choose_interface(rendezvous.host)
        self._end, self._device = end, device
        self._timeout = timedelta(seconds=rendezvous.timeout_s)
        connect_timeout = min(_CONNECT_TIMEOUT, self._timeout)
        client = dist.TCPStore(rendezvous.host, rendezvous.port, is_master=False, timeout=connect_timeout)
        store = dist.PrefixStore(rendezvous.name, client)
        self._control: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), end, _GROUP_SIZE, connect_timeout)
        self._data: Any = self._control
        if device.type == "cuda" and not rendezvous.shares_device:
            self._data = open_nccl_group(dist.PrefixStore("nccl", store), end, self._timeout)

    def begin(self, max_bytes: int) -> None:
        """Wait for the engine to be ready. gloo notices at once if the engine has died, whereas NCCL would hang.

        `max_bytes` is the size of the largest bucket.
        """
        self._signal(ENGINE)

    def send(self, flat: Tensor) -> Wait:
        sent = self._broadcast(self._data, flat, LEARNER)
        receipt = self._broadcast(self._control, torch.zeros(1), ENGINE)

        def wait() -> None:
            # The receipt comes first. If the engine has died it fails at once, whereas NCCL would wait out the timeout,
            # and by then the other ranks and the driver would have given this rank up.
            receipt()
            sent()

        return wait

    def receive(self, size: int) -> tuple[Tensor, Wait]:
        flat = torch.empty(size, dtype=torch.uint8, device=self._device)
        arrived = self._broadcast(self._data, flat, LEARNER)

        def wait() -> None:
            arrived()
            self._signal(ENGINE)

        return flat, wait

    def end(self) -> None:
        """Wait until the engine has received the last bucket."""
        self._signal(ENGINE)

    def close(self) -> None:
        if self._data is not self._control:
            self._data.abort()
        del self._data, self._control  # dropping the groups closes their sockets

    def _signal(self, source: int) -> None:
        """Block until the end `source` has reached its matching call."""
        self._broadcast_and_wait(torch.zeros(1), source)

    def _broadcast_and_wait(self, tensor: Tensor, source: int) -> None:
        wait = self._broadcast(self._control, tensor, source)
        wait()

    def _broadcast(self, group: Any, tensor: Tensor, source: int) -> Wait:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = source, self._timeout
        work = group.broadcast([tensor], options)
        return lambda: work.wait(self._timeout)


class SameDevicePairGroup(PairGroup):
    """The connection between two processes on one GPU, which NCCL refuses.

    Both ends map one buffer through CUDA IPC. The learner copies each bucket in, and the engine copies it out.
    """

    _buffer: Tensor | None = None

    def begin(self, max_bytes: int) -> None:
        super().begin(max_bytes)
        if self._end == LEARNER:
            self._buffer = shareable_buffer(max_bytes, self._device)
            handle = reduce_tensor(self._buffer)  # a function that maps the buffer, and its arguments
            self._broadcast_bytes(bytes(ForkingPickler.dumps(handle)))
        else:
            rebuild, arguments = pickle.loads(self._broadcast_bytes(b""))
            if self._device.type == "cuda":  # argument 6 is the GPU's index, which may differ in this process
                arguments = (*arguments[:6], self._device.index or 0, *arguments[7:])
            self._buffer = rebuild(*arguments)

    def send(self, flat: Tensor) -> Wait:
        assert self._buffer is not None
        self._buffer[: len(flat)].copy_(flat)
        self._hand_over(LEARNER)
        return lambda: self._signal(ENGINE)

    def receive(self, size: int) -> tuple[Tensor, Wait]:
        flat = torch.empty(size, dtype=torch.uint8, device=self._device)

        def copy() -> None:
            assert self._buffer is not None
            self._signal(LEARNER)
            flat.copy_(self._buffer[:size])
            self._hand_over(ENGINE)

        return flat, copy

    def end(self) -> None:
        if self._end == ENGINE:  # the engine must unmap the buffer before the learner frees it
            self._buffer = None
        super().end()
        self._buffer = None

    def _hand_over(self, source: int) -> None:
        """Finish this end's copy, then let the other end use the buffer."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._signal(source)

    def _broadcast_bytes(self, message: bytes) -> bytes:
        """Send bytes from the learner to the engine, and return them at both ends. The engine passes b""."""
        size = torch.tensor([len(message)])
        self._broadcast_and_wait(size, LEARNER)
        content = torch.tensor(list(message.ljust(int(size))), dtype=torch.uint8)  # at the engine, blanks to overwrite
        self._broadcast_and_wait(content, LEARNER)
        return bytes(content.tolist())


def shareable_buffer(size: int, device: torch.device) -> Tensor:
    """Allocate a buffer that another process can map.

    Expandable segments are turned off for it, because mapping one needs a permission that containers often lack.
    """
    if device.type != "cuda" or "expandable_segments:True" not in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        return torch.empty(size, dtype=torch.uint8, device=device)
    set_allocator_settings("expandable_segments:False")
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    finally:
        set_allocator_settings("expandable_segments:True")
