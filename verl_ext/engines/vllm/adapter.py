"""Handing LoRA adapters to vLLM. The base weights are never written, so they cannot drift."""

from __future__ import annotations

import asyncio
import json
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch

from verl_ext.config.settings import ModelSettings
from verl_ext.engines.vllm.weights import fetch, memory_file
from verl_ext.weights.shards import Bucket

if TYPE_CHECKING:
    from vllm import AsyncLLMEngine
    from vllm.lora.request import LoRARequest

_WARM_UP_ID = 1  # vLLM gives it to the made-up adapter of its dummy batches


class AdapterSlot:
    """vLLM's one slot for an adapter.

    The adapter's files stay until the next one is in, because vLLM reads them again whenever it has evicted it.
    """

    def __init__(self, llm: AsyncLLMEngine, lora: ModelSettings) -> None:
        self._llm, self._lora = llm, lora
        self._files = ExitStack()
        self.request: LoRARequest | None = None
        """What a request must name to be served with the newest adapter."""

    async def load(self, buckets: Iterable[Bucket]) -> None:
        from vllm.lora.request import LoRARequest

        tensors = {
            f"base_model.model.{name}": tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            async for bucket in fetch(buckets)
            for name, tensor in bucket.items()
        }
        lora = self._lora
        settings = {"r": lora.lora_rank, "lora_alpha": lora.lora_alpha, "target_modules": lora.target_modules}
        number = (self.request.lora_int_id if self.request else _WARM_UP_ID) + 1
        with ExitStack() as files:
            # vLLM takes adapters from a folder only, so it gets one whose weights are a link to memory.
            folder = files.enter_context(tempfile.TemporaryDirectory())
            file, path = files.enter_context(memory_file())
            await asyncio.to_thread(lambda: file.write(safetensors.torch.save(tensors)))
            file.flush()
            Path(folder, "adapter_model.safetensors").symlink_to(path)
            Path(folder, "adapter_config.json").write_text(json.dumps(settings))
            request = LoRARequest(lora_name=f"policy-{number}", lora_int_id=number, lora_path=folder)
            await self._llm.add_lora(request)
            self._files.close()
            self.request, self._files = request, files.pop_all()

    def close(self) -> None:
        self._files.close()
