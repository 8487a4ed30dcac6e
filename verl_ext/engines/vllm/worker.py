"""The code that runs inside vLLM's workers, which import it for `WeightAudit`. Nothing that reaches it is pickled."""

import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import psutil
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import layerwise

from verl_ext.engines.vllm.options import OWNER_VARIABLE, TRANSFER_BACKENDS
from verl_ext.engines.vllm.weights import Place, buffer_size, rebuild_arguments, unpack
from verl_ext.weights.pair_groups import device_identity

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


@dataclass
class PackedBucket(WeightTransferUpdateInfo):
    """A bucket of tensors in one buffer, which is given by `path` on CPU and by `handles` on GPUs."""

    places: list[Place]
    path: str = ""
    handles: dict[str | None, list[Any]] = field(default_factory=dict)
    """The buffer's IPC handle on each GPU, by the GPU's UUID."""


class PackedIpcEngine(IPCWeightTransferEngine):
    """Loads packed buckets from a GPU's memory. It starts and finishes an update as vLLM's IPC engine does."""

    update_info_cls: Any = PackedBucket

    def receive_weights(self, update_info: Any) -> None:
        handle = update_info.handles[device_identity(self.device)]
        buffer = rebuild_cuda_tensor(*rebuild_arguments(handle, self.device.index))
        # vLLM holds a tensor until its layer is whole, and a view would keep the sender's whole buffer alive.
        self._load([(name, view.clone()) for name, view in unpack(buffer, update_info.places)])

    @torch.no_grad()
    def _load(self, weights: list[tuple[str, torch.Tensor]]) -> None:
        model: Any = self.model
        model.load_weights(weights)


class SharedMemoryEngine(PackedIpcEngine):
    """The same on CPU, from a file in memory."""

    def receive_weights(self, update_info: Any) -> None:
        buffer = torch.from_file(update_info.path, size=buffer_size(update_info.places), dtype=torch.uint8)
        self._load(unpack(buffer, update_info.places))

    @torch.no_grad()
    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        for layer in list(self.model.modules()):
            # CPU layers keep a packed copy of their weights. A tied head is sent no tensor that would renew it.
            if isinstance(layer, ParallelLMHead):
                layer.quant_method.process_weights_after_loading(layer)
            # vLLM packs experts for the CPU's kernel only at the first load.
            if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
                kernel.fused_experts.process_weights_after_loading(layer)


class WeightAudit:
    """vLLM mixes this class into its worker."""

    def unloaded_tensors(self) -> list[str]:
        """During an update, return the parameters of the layers that have received nothing."""
        worker = cast("Worker", self)
        configs = worker.model_config.hf_config, worker.model_config.hf_text_config  # a wrapper may say it in either
        is_tied = any(getattr(config, "tie_word_embeddings", False) for config in configs)
        names = []
        for name, layer in worker.get_model().named_modules():
            info = layerwise.get_layerwise_info(layer)
            got_nothing = info.can_load() and info.load_numel_total and not info.load_numel
            is_tied_head = is_tied and isinstance(layer, ParallelLMHead)
            if got_nothing and not is_deferred_attention_layer(layer) and not is_tied_head:
                names += [f"{name}.{parameter}" for parameter, _ in layer.named_parameters(recurse=False)]
        return names


def exit_with(pid: int) -> None:
    """End this process when the given one ends.

    A worker would otherwise outlive a killed owner, and keep its GPU. An engine core ends with any of its workers.
    """
    with suppress(psutil.NoSuchProcess):
        owner = psutil.Process(pid)
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


WeightTransferEngineFactory.register_engine(TRANSFER_BACKENDS["cuda"], PackedIpcEngine)
WeightTransferEngineFactory.register_engine(TRANSFER_BACKENDS["cpu"], SharedMemoryEngine)
# vLLM would warn at every update of a tied head and of rotary tables. `unloaded_tensors` finds what is really missing.
logging.getLogger(layerwise.__name__).addFilter(lambda record: "Failed to load weights" not in record.msg)

owner_pid = int(os.environ.get(OWNER_VARIABLE, os.getpid()))
if owner_pid != os.getpid():  # this is one of vLLM's processes, and not the rollout worker that owns them
    threading.Thread(target=exit_with, args=(owner_pid,), daemon=True).start()
