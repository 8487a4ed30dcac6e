"""The code that runs inside vLLM's processes. Calls reach it as plain values, so nothing is pickled."""

import os
import threading
import time
from contextlib import suppress
from typing import Any

import psutil
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from verl_ext.engines.vllm.options import OWNER_VARIABLE


class WeightReceiver:
    """The methods that receive weights. vLLM mixes this class into its worker, so `self` is that worker."""

    def begin_shared_update(self: Any) -> None:
        # CPU layers keep only a packed form of their weights; this makes them loadable again.
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.get_model())

    def load_shared_bucket(self: Any, path: str, size: int, places: list[tuple[str, str, list[int], int, int]]) -> None:
        memory = torch.from_file(path, size=size, dtype=torch.uint8)
        weights = [
            (name, memory[start:end].view(getattr(torch, dtype)).view(shape))
            for name, dtype, shape, start, end in places
        ]
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            self.get_model().load_weights(weights)

    def end_shared_update(self: Any) -> None:
        modules = list(self.get_model().modules())
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            finalize_layerwise_reload(self.get_model(), self.model_config)
            # A tied head is sent no tensor of its own, so nothing above renews its packed copy.
            for head in (module for module in modules if isinstance(module, ParallelLMHead)):
                head.quant_method.process_weights_after_loading(head)
            # vLLM packs experts for the CPU's kernel only at the first load.
            for layer in modules:
                if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
                    kernel.fused_experts.process_weights_after_loading(layer)

    def unloaded_tensors(self: Any) -> list[str]:
        """During an update, return the parameters of the layers that have received nothing."""
        is_tied = getattr(self.model_config.hf_text_config, "tie_word_embeddings", False)
        names = []
        for name, layer in self.get_model().named_modules():
            info = get_layerwise_info(layer)
            got_nothing = info.can_load() and info.load_numel_total and not info.load_numel
            is_tied_head = is_tied and isinstance(layer, ParallelLMHead)
            if got_nothing and not is_deferred_attention_layer(layer) and not is_tied_head:
                names += [f"{name}.{parameter}" for parameter, _ in layer.named_parameters(recurse=False)]
        return names

    def load_ipc_bucket(self: Any, update: dict[str, Any]) -> None:
        self.update_weights(restore_ipc_update(update))


def restore_ipc_update(update: dict[str, Any]) -> dict[str, Any]:
    """Put back the classes and the dtype, which `plain_ipc_handle` left out."""

    def restore(handle: list[Any], dtype: str) -> tuple[Any, ...]:
        size, stride, offset, *storage = handle
        geometry = torch.Size(size), tuple(stride), offset
        return torch.Tensor, *geometry, torch.storage.TypedStorage, getattr(torch, dtype), *storage

    handles = [
        {gpu: restore(handle, dtype) for gpu, handle in by_gpu.items()}
        for by_gpu, dtype in zip(update["ipc_handles"], update["dtype_names"], strict=True)
    ]
    return update | {"ipc_handles": handles}


class SingleExecutor(UniProcExecutor):
    """vLLM's executor, unchanged. Naming it here makes the engine core import this module, which starts `exit_with`."""


class ParallelExecutor(MultiprocExecutor):
    """The same as `SingleExecutor`, for more than one GPU."""


def exit_with(pid: int) -> None:
    """End this process when the given one ends.

    The engine core would otherwise outlive a killed owner, and keep its GPU.
    """
    with suppress(psutil.NoSuchProcess):
        owner = psutil.Process(pid)
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


owner_pid = int(os.environ.get(OWNER_VARIABLE, os.getpid()))
if owner_pid != os.getpid():  # this is one of vLLM's processes, and not the rollout worker that owns them
    threading.Thread(target=exit_with, args=(owner_pid,), daemon=True).start()
