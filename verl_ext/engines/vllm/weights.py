"""Three ways to hand weights to vLLM's workers: shared memory, CUDA IPC, and a LoRA adapter."""

from __future__ import annotations

import asyncio
import json
import os
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import safetensors.torch
import torch
from torch.multiprocessing.reductions import reduce_tensor

from verl_ext.config.settings import ModelSettings
from verl_ext.models.checkpoint_layout import require_arrival
from verl_ext.weights.shards import Bucket, round_up

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.async_llm import AsyncLLM

_ALIGNMENT_BYTES = 64


async def send_shared(llm: AsyncLLM, buckets: Iterable[Bucket]) -> None:
    """Send weights to CPU workers, each bucket through a file in memory."""
    await llm.collective_rpc("begin_shared_update")
    async for bucket in fetch(buckets):
        # A new file each time: the worker still reads the last one if a fused layer spans the two.
        with memory_file() as (file, path):
            places = await asyncio.to_thread(write_bucket, file, bucket)
            await llm.collective_rpc("load_shared_bucket", args=(path, file.tell(), places))
    await require_all_loaded(llm)
    await llm.collective_rpc("end_shared_update")


async def require_all_loaded(llm: AsyncLLM) -> None:
    """Raise if a layer received no weights. vLLM itself would go on with whatever that layer held."""
    by_worker = await llm.collective_rpc("unloaded_tensors")
    require_arrival(needed={name for names in by_worker for name in names}, arrived=(), engine="vLLM")


def write_bucket(file: BinaryIO, bucket: Bucket) -> list[tuple[str, str, list[int], int, int]]:
    """Write the tensors to the file. Return the name, dtype, shape, first byte and end byte of each."""
    places = []
    for name, tensor in bucket.items():
        start = file.seek(round_up(file.tell(), _ALIGNMENT_BYTES))
        file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        places.append((name, dtype_name(tensor), list(tensor.shape), start, file.tell()))
    file.flush()
    return places


async def send_ipc(llm: AsyncLLM, buckets: Iterable[Bucket], gpus: int) -> None:
    """Send weights through vLLM's CUDA IPC engine. vLLM's own sender serves one GPU per process, and needs pickle."""
    await llm.start_weight_update()
    async for bucket in fetch(buckets):
        update, copies = await asyncio.to_thread(export_bucket, bucket, gpus)
        await llm.collective_rpc("load_ipc_bucket", args=(update,))
        copies.clear()  # torch does not free a copy while a worker still maps it
    await require_all_loaded(llm)
    await llm.finish_weight_update()
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()


def export_bucket(bucket: Bucket, gpus: int) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """Copy a bucket to every GPU, since each rank cuts its shard from whole tensors.

    Return the update, which holds IPC handles of the copies, and the copies, which must live until it is loaded.
    """
    handles: list[dict[str, list[Any]]] = [{} for _ in bucket]  # for each tensor, its handle by the GPU's UUID
    copies = []
    for index in range(gpus):
        gpu = str(torch.cuda.get_device_properties(index).uuid)
        for by_gpu, tensor in zip(handles, bucket.values(), strict=True):
            copies.append(tensor.detach().contiguous().to(f"cuda:{index}"))
            _, rebuild_arguments = reduce_tensor(copies[-1])
            by_gpu[gpu] = plain_ipc_handle(rebuild_arguments)
        torch.cuda.synchronize(index)
    return describe_ipc_update(bucket, handles), copies


def describe_ipc_update(bucket: Bucket, handles: list[dict[str, list[Any]]]) -> dict[str, Any]:
    """Return the update in the form that vLLM's IPC engine takes."""
    return {
        "names": list(bucket),
        "dtype_names": [dtype_name(tensor) for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
        "ipc_handles": handles,
    }


def plain_ipc_handle(arguments: tuple[Any, ...]) -> list[Any]:
    """Return the arguments of torch's `rebuild_cuda_tensor`, without those that only pickle could carry."""
    _tensor_class, size, stride, offset, _storage_class, _dtype, *storage = arguments
    return [list(size), list(stride), offset, *storage]


async def send_adapter(llm: AsyncLLM, buckets: Iterable[Bucket], lora: ModelSettings, number: int) -> LoRARequest:
    """Put a new adapter in vLLM's one slot. The base weights are never written, so they cannot drift."""
    from vllm.lora.request import LoRARequest

    tensors = {
        f"base_model.model.{name}": tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        async for bucket in fetch(buckets)
        for name, tensor in bucket.items()
    }
    settings = {"r": lora.lora_rank, "lora_alpha": lora.lora_alpha, "target_modules": lora.target_modules}
    # vLLM takes adapters from a folder only, so it gets one whose weights are a link to memory.
    with tempfile.TemporaryDirectory() as folder, memory_file() as (file, path):
        await asyncio.to_thread(lambda: file.write(safetensors.torch.save(tensors)))
        file.flush()
        Path(folder, "adapter_model.safetensors").symlink_to(path)
        Path(folder, "adapter_config.json").write_text(json.dumps(settings))
        adapter = LoRARequest(lora_name=f"policy-{number}", lora_int_id=number, lora_path=folder)
        await llm.add_lora(adapter)
    return adapter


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


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
