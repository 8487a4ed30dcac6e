"""Sleep and a weight update as on two GPUs. Host memory stands in for theirs, since there are none."""

import asyncio
import inspect
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor
from vllm.config import WeightTransferConfig
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from tests.tiny import tiny_model
from tests.vllm.engines import (
    buckets_of,
    plan_for,
)
from verl_ext.engines.vllm import weights, worker
from verl_ext.engines.vllm.engine import VllmEngine
from verl_ext.engines.vllm.options import (
    engine_arguments,
)
from verl_ext.engines.vllm.statistics import EngineStatistics
from verl_ext.engines.vllm.weight_names import WeightTranslator
from verl_ext.engines.vllm.weights import send_weights


@pytest.fixture
def shared_buffers(monkeypatch):
    """Replace CUDA IPC by a list, to which a handle is an index. The handles have the form of torch's."""
    buffers, signature = [], inspect.signature(rebuild_cuda_tensor)

    def share(buffer):
        buffers.append(buffer)
        values = dict.fromkeys(signature.parameters, 0) | {
            "tensor_cls": torch.Tensor,
            "tensor_size": buffer.size(),
            "tensor_stride": buffer.stride(),
            "storage_cls": torch.storage.TypedStorage,
            "dtype": buffer.dtype,
            "storage_device": (len(buffers) - 1) % 2,
            "storage_handle": len(buffers).to_bytes(2),
        }
        sent[values["storage_handle"]] = tuple(values.values())
        return rebuild_cuda_tensor, tuple(values.values())

    def rebuild(*arguments):
        handle = signature.bind(*arguments).arguments["storage_handle"]
        assert arguments == sent[handle]
        return buffers[int.from_bytes(handle) - 1]

    sent = {}
    monkeypatch.setattr(weights, "reduce_tensor", share)
    monkeypatch.setattr(worker, "rebuild_cuda_tensor", rebuild)
    monkeypatch.setattr(weights, "shareable_buffer", lambda size, _: torch.empty(size, dtype=torch.uint8))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=f"GPU-{gpu.index}"))
    for module, name in ((torch.cuda, "synchronize"), (torch.cuda, "ipc_collect"), (torch.accelerator, "synchronize")):
        monkeypatch.setattr(module, name, lambda *_: None)
    return buffers


def front_end(plan):
    """Return a stand-in for vLLM's front end, which passes updates on as it does, and what each GPU has loaded."""
    llm = create_autospec(AsyncLLM, instance=True)  # refuses a call that the real method would
    llm.errored, llm.collective_rpc.return_value = False, []
    llm.model_config = SimpleNamespace(enable_sleep_mode=True, return_sampling_mask=False, get_vocab_size=lambda: 1)
    llm.vllm_config = SimpleNamespace(
        speculative_config=None, parallel_config=SimpleNamespace(world_size_across_dp=2), model_config=llm.model_config
    )
    transfer, loaded = WeightTransferConfig(**engine_arguments(plan)["weight_transfer_config"]), [{}, {}]
    receivers = [
        WeightTransferEngineFactory.create_engine(
            transfer, llm.vllm_config, torch.device("cuda", gpu), SimpleNamespace(load_weights=loaded[gpu].update)
        )
        for gpu in range(2)
    ]

    def update_weights(request):
        for receiver in receivers:
            receiver.update_weights(MsgpackDecoder().decode(MsgpackEncoder().encode(request.update_info)))

    llm.update_weights.side_effect = update_weights
    return llm, loaded


def test_an_engine_sleeps_and_wakes_to_the_whole_model_in_one_buffer_a_gpu(model_folder, shared_buffers):
    plan = plan_for(model_folder(), gpus=2, tensor_model_parallel_size=2)
    llm, loaded = front_end(plan)
    engine = VllmEngine(plan, WeightTranslator(plan), None, llm, EngineStatistics(), processes=[])
    asyncio.run(engine.sleep())
    asyncio.run(engine.load_weights(buckets_of((model := tiny_model()).named_parameters())))
    assert [(name, keywords) for name, _, keywords in llm.method_calls if name != "collective_rpc"] == [
        ("sleep", {"level": 2}),
        ("wake_up", {"tags": ["weights"]}),
        ("start_weight_update", {}),
        ("update_weights", {}),
        ("finish_weight_update", {}),
        ("wake_up", {}),
        ("resume_generation", {}),
    ]
    assert len(shared_buffers) == 2
    torch.testing.assert_close(loaded, [dict(model.named_parameters())] * 2, atol=0, rtol=0)


def test_tensors_of_any_layout_arrive_and_do_not_hold_on_to_the_buffer(model_folder, shared_buffers):
    llm, loaded = front_end(plan_for(model_folder(), gpus=2, tensor_model_parallel_size=2))
    odd = {"odd": torch.randn(3).bfloat16(), "transposed": torch.randn(5, 7).T, "scalar": torch.tensor(4)}
    asyncio.run(send_weights(llm, buckets_of(odd.items()), "cuda"))
    for buffer in shared_buffers:
        buffer.zero_()
    torch.testing.assert_close(loaded, [odd, odd], atol=0, rtol=0)
