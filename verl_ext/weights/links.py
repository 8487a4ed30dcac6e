"""The connection between one learner rank and one engine, over which buckets go from device to device.

Each pair has process groups of its own, so the loss of an engine disturbs no other, and its replacement just gets a new
link. Between two GPUs the bytes go through NCCL, between CPUs through gloo, and within one GPU through a shared buffer.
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

LEARNER, ENGINE = 0, 1
_CONNECTING = timedelta(seconds=120)
Wait = Callable[[], object]


@dataclass(frozen=True)
class Route:
    """Where the two ends of a link meet."""

    name: str
    host: str
    port: int
    shares_device: bool
    timeout_s: float


def device_identity(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def open_link(route: Route, end: int, device: torch.device) -> "Link":
    return (BufferLink if route.shares_device else Link)(route, end, device)


class Link:
    """Both ends call `begin`, then `send` or `receive` for each bucket. A failure raises RuntimeError."""

    def __init__(self, route: Route, end: int, device: torch.device) -> None:
        choose_interface(route.host)
        self._end, self._device, self._timeout = end, device, timedelta(seconds=route.timeout_s)
        connecting = min(_CONNECTING, self._timeout)
        store = dist.PrefixStore(route.name, dist.TCPStore(route.host, route.port, None, False, connecting))
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = connecting
        options._devices = [gloo.create_device(interface=os.environ["GLOO_SOCKET_IFNAME"].partition(",")[0])]
        self._data = self._control = gloo(dist.PrefixStore("gloo", store), end, 2, options)
        if device.type == "cuda" and not route.shares_device:
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout = self._timeout
            self._data = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), end, 2, nccl)

    def begin(self, most_bytes: int) -> None:
        """gloo notices at once that the other end has died, where NCCL would wait."""
        self._signal(ENGINE)

    def send(self, flat: Tensor) -> Wait:
        return self._broadcast(self._data, flat, LEARNER)

    def receive(self, size: int) -> tuple[Tensor, Wait]:
        flat = torch.empty(size, dtype=torch.uint8, device=self._device)
        return flat, self._broadcast(self._data, flat, LEARNER)

    def end(self) -> None:
        self._signal(ENGINE)

    def close(self) -> None:
        if self._data is not self._control:
            self._data.abort()
        del self._data, self._control  # which closes the sockets

    def _signal(self, source: int) -> None:
        self._broadcast(self._control, torch.zeros(1), source)()

    def _broadcast(self, group: Any, tensor: Tensor, source: int) -> Wait:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = source, self._timeout
        work = group.broadcast([tensor], options)
        return lambda: work.wait(self._timeout)


class BufferLink(Link):
    """NCCL refuses two ranks on one GPU. The engine copies each bucket out of a buffer that both have mapped."""

    _buffer: Tensor | None = None

    def begin(self, most_bytes: int) -> None:
        super().begin(most_bytes)
        if self._end == LEARNER:
            self._buffer = _shareable(most_bytes, self._device)
            self._pass_on(bytes(ForkingPickler.dumps(reduce_tensor(self._buffer))))
        else:
            rebuild, arguments = pickle.loads(self._pass_on(b""))
            if self._device.type == "cuda":  # the GPU has another number in this process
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
        if self._end == ENGINE:
            self._buffer = None
        super().end()
        self._buffer = None

    def _hand_over(self, source: int) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._signal(source)

    def _pass_on(self, message: bytes) -> bytes:
        self._broadcast(self._control, size := torch.tensor([len(message)]), LEARNER)()
        content = torch.tensor(list(message.ljust(int(size))), dtype=torch.uint8)
        self._broadcast(self._control, content, LEARNER)()
        return bytes(content.tolist())


def _shareable(size: int, device: torch.device) -> Tensor:
    """Another process can map an expandable segment only with a right that containers often lack."""
    if device.type != "cuda" or "expandable_segments:True" not in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        return torch.empty(size, dtype=torch.uint8, device=device)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
