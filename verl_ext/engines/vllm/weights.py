"""Handing weights to vLLM's workers. `worker.py` has the receiving end.

Each bucket is packed into one buffer, which the workers map: a file in memory on CPU, and CUDA IPC on GPUs. vLLM has a
packed form of its own, but its layout differs between releases, and its sender serves one GPU and needs pickle.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
from torch.multiprocessing.reductions import reduce_tensor

from verl_ext.config.settings import Device
from verl_ext.models.checkpoint_layout import require_arrival
from verl_ext.weights.pair_groups import device_identity, shareable_buffer
from verl_ext.weights.shards import Bucket, round_up

if TYPE_CHECKING:
    from vllm import AsyncLLMEngine

_ALIGNMENT_BYTES = 64
Place = tuple[str, str, list[int], int, int]
"""A tensor's name, dtype and shape, and its first byte and end byte in the buffer."""


async def send_weights(llm: AsyncLLMEngine, buckets: Iterable[Bucket], device: Device) -> None:
    """Overwrite all of vLLM's weights. Raise if a layer received none: vLLM would go on with whatever it held."""
    send = _send_by_ipc if device == "cuda" else _send_by_file
    await llm.start_weight_update()
    async for bucket in fetch(buckets):
        await send(llm, bucket)
    by_worker = await llm.collective_rpc("unloaded_tensors")
    require_arrival(needed={name for names in by_worker for name in names}, arrived=(), engine="vLLM")
    await llm.finish_weight_update()
    if device == "cuda":
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


async def _send_by_file(llm: AsyncLLMEngine, bucket: Bucket) -> None:
    places = places_of(bucket)
    # A new file each time: the worker still reads the last one if a fused layer spans the two.
    with memory_file() as (file, path):
        await asyncio.to_thread(_write, file, bucket, places)
        await _update(llm, {"places": places, "path": path})


async def _send_by_ipc(llm: AsyncLLMEngine, bucket: Bucket) -> None:
    places = places_of(bucket)
    gpus = [torch.device("cuda", index) for index in range(llm.vllm_config.parallel_config.world_size_across_dp)]

    def export() -> dict[str | None, torch.Tensor]:
        buffers = pack(bucket, places, gpus)
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        return dict(zip(map(device_identity, gpus), buffers, strict=True))

    buffers = await asyncio.to_thread(export)
    handles = {uuid: plain_ipc_handle(reduce_tensor(buffer)[1]) for uuid, buffer in buffers.items()}
    await _update(llm, {"places": places, "handles": handles})


async def _update(llm: AsyncLLMEngine, update: dict[str, Any]) -> None:
    from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

    await llm.update_weights(WeightTransferUpdateRequest(update_info=update))


def places_of(bucket: Bucket) -> list[Place]:
    places, end = [], 0
    for name, tensor in bucket.items():
        start = round_up(end, _ALIGNMENT_BYTES)
        end = start + tensor.nbytes
        places.append((name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape), start, end))
    return places


def unpack(buffer: torch.Tensor, places: list[Place]) -> list[tuple[str, torch.Tensor]]:
    """Return the tensors as views of the buffer."""
    return [
        (name, buffer[start:end].view(getattr(torch, dtype)).view(shape)) for name, dtype, shape, start, end in places
    ]


def pack(bucket: Bucket, places: list[Place], devices: list[torch.device]) -> list[torch.Tensor]:
    """Return a buffer with the whole bucket on each device, since each of vLLM's ranks cuts its own shard."""
    first, *others = (shareable_buffer(buffer_size(places), device) for device in devices)
    for name, view in unpack(first, places):
        view.copy_(bucket[name].detach())
    return [first, *(other.copy_(first) for other in others)]


def buffer_size(places: list[Place]) -> int:
    *_, end = places[-1]
    return end


def _write(file: BinaryIO, bucket: Bucket, places: list[Place]) -> None:
    for name, _, _, start, _ in places:
        file.seek(start)
        file.write(bucket[name].detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    file.flush()


def plain_ipc_handle(arguments: tuple[Any, ...]) -> list[Any]:
    """Return a buffer's arguments for `rebuild_cuda_tensor`, without its device and what only pickle could carry."""
    _tensor_class, size, stride, offset, _storage_class, _dtype, _device, *storage = arguments
    return [list(size), list(stride), offset, *storage]


def rebuild_arguments(handle: list[Any], device_index: int) -> tuple[Any, ...]:
    """Undo `plain_ipc_handle`, in a process that knows the buffer's GPU by this index."""
    size, stride, offset, *storage = handle
    geometry = torch.Size(size), tuple(stride), offset
    return torch.Tensor, *geometry, torch.storage.TypedStorage, torch.uint8, device_index, *storage


async def fetch(buckets: Iterable[Bucket]) -> AsyncIterator[Bucket]:
    """Iterate over the buckets in a thread, since the next one may have to cross the network."""
    iterator = iter(buckets)
    while (bucket := await asyncio.to_thread(next, iterator, None)) is not None:
        if bucket:
            yield bucket


@contextmanager
def memory_file() -> Iterator[tuple[BinaryIO, str]]:
    """Yield an anonymous file and a path to it.

    Unlike a file in /dev/shm, it has no size limit and cannot be left behind.
    """
    with os.fdopen(os.memfd_create("weights"), "wb") as file:
        yield file, f"/proc/{os.getpid()}/fd/{file.fileno()}"
