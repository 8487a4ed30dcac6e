"""torch's CUDA build, told that it has a GPU. Only `make check-cuda` can run these tests."""

import copy
import ctypes
import os
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cuda.fakes import CUDA, FakeOnTheGpu

collect_ignore_glob = [] if "no_driver" in os.environ.get("LD_PRELOAD", "") else ["test_*"]

_BOTH = {"regs_per_multiprocessor": 65536, "max_threads_per_multi_processor": 2048, "max_threads_per_block": 1024}
_BOTH |= {"minor": 0, "warp_size": 32, "total_memory": 80 << 30, "shared_memory_per_block": 48 << 10, "gcnArchName": ""}
_BOTH |= {"memory_clock_rate": 2_000_000, "memory_bus_width": 5120}


def _gpu(name, major, processors, shared_kib, cache_mib):
    shared = {
        "shared_memory_per_block_optin": shared_kib << 10,
        "shared_memory_per_multiprocessor": shared_kib + 1 << 10,
    }
    return SimpleNamespace(
        name=name, major=major, multi_processor_count=processors, L2_cache_size=cache_mib << 20, **shared, **_BOTH
    )


GPUS = {"90": _gpu("NVIDIA H100", 9, 132, 227, 50), "80": _gpu("NVIDIA A100", 8, 108, 163, 40)}


@pytest.fixture(scope="session")
def gpu():
    """One for each process, by CUDA_ARCHITECTURE: torch remembers what it has learned of a device."""
    chosen, stream = GPUS[os.environ["CUDA_ARCHITECTURE"]], MagicMock()
    answers = {
        "get_device_properties": chosen,
        "get_device_capability": (chosen.major, 0),
        "get_device_name": chosen.name,
    }
    answers |= dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0)
    answers |= dict.fromkeys(("set_device", "synchronize", "_lazy_init", "empty_cache", "manual_seed"))
    answers |= {"device_count": 1, "is_bf16_supported": True, "is_available": False}
    answers |= {"max_memory_allocated": 1, "max_memory_reserved": 1, "stream": nullcontext()}
    answers |= dict.fromkeys(("Stream", "current_stream", "Event"), stream)
    with pytest.MonkeyPatch.context() as patch, torch.autograd.set_multithreading_enabled(False):
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        torch._C._ensureCUDADeviceGuardSet()  # while there is no device, this puts in a guard that needs no driver
        ctypes.c_int.in_dll(ctypes.CDLL(None), "devices_to_report").value = 127
        yield chosen


@pytest.fixture(scope="session")
def triton_target(gpu):
    import triton
    from triton.backends.compiler import GPUTarget

    driver = {"get_current_target": GPUTarget("cuda", 10 * gpu.major, 32), "get_active_torch_device": CUDA}
    driver |= {"get_current_device": 0, "get_current_stream": 0}
    triton.runtime.driver.set_active(
        SimpleNamespace(**{name: lambda *_, value=value: value for name, value in driver.items()})
    )


@pytest.fixture
def built(gpu, triton_target, monkeypatch):
    """The graphs that Dynamo has traced, and the names and sources of the kernels that became machine code."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import compile_fx, scheduler
    from torch._inductor.runtime import triton_helpers, triton_heuristics

    from verl_ext.kernels import compilation

    built = SimpleNamespace(graphs=0, kernels=[], sources=[])

    def to_machine_code(kernel, *_, **__):
        if not kernel.compile_results:
            assert kernel.deterministic_mode and len(kernel.configs) == 1  # so no timing chooses
            kernel._precompile_worker()
            [result] = kernel.compile_results
            assert result.kernel.asm["cubin"] and result.kernel.metadata.shared <= gpu.shared_memory_per_block_optin
            assert "tt.atomic" not in result.kernel.asm["ttir"]  # which would add in no fixed order
            built.kernels.append(kernel.fn.__name__)
            built.sources.append(kernel.fn.src)

    def compile_but_run_the_graph(graph, inputs, **options):
        uncompiled = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        compile_fx.compile_fx_inner(graph, inputs, **options)
        return make_boxed_func(uncompiled.forward)

    def backend(graph, inputs, options):
        built.graphs += 1
        return compile_fx.compile_fx(graph, inputs, inner_compile=compile_but_run_the_graph, config_patches=options)

    for owner in (CudaInterface, CudaInterface.Worker):
        monkeypatch.setattr(owner, "get_device_properties", lambda *_: gpu)
    monkeypatch.setattr(CudaInterface, "is_bf16_supported", torch.cuda.is_bf16_supported)
    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda: True)
    monkeypatch.setattr(scheduler, "has_triton", lambda: True)
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    monkeypatch.setattr(triton_heuristics.CachingAutotuner, "precompile", to_machine_code)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    compile_as_asked = torch.compile
    monkeypatch.setattr(torch, "compile", lambda code, **options: compile_as_asked(code, backend=backend, **options))
    compilation.compiled.cache_clear()
    torch._dynamo.reset()
    no_real_tensors = {
        "pattern_matcher": False,
        "joint_graph_constant_folding": False,
        "use_static_cuda_launcher": False,
    }
    with (
        torch._inductor.config.patch(compile_threads=1, force_disable_caches=True, **no_real_tensors),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield built


@pytest.fixture
def fake_gpu(gpu, monkeypatch):
    from torch.distributed.fsdp._fully_shard import _fsdp_init

    from tests.pretend import fused_attention
    from verl_ext.kernels import compilation

    def launch(kernel, *arguments, **_):
        assert all(tensor.is_cuda for tensor in arguments if isinstance(tensor, torch.Tensor))

    mode, make = FakeOnTheGpu(), torch.tensor
    monkeypatch.setattr("triton.JITFunction.run", launch)
    monkeypatch.setattr(compilation, "compiled", lambda function: function)
    # transformers would skip the checks that read a tensor back.
    monkeypatch.setattr("transformers.utils.import_utils.is_fake_tensor", lambda _: False)
    monkeypatch.setattr(_fsdp_init, "_move_states_to_device", mode.move)
    # These would ask the driver, or refuse a fake tensor.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: mode.pin(tensor))
    monkeypatch.setattr(torch, "tensor", lambda data, device=None, **more: make(data, **more).to(device))
    monkeypatch.setattr(torch._C, "_select_conv_backend", lambda *_, **__: torch._C._ConvBackend.Cudnn)
    monkeypatch.setattr(FakeTensor, "tolist", lambda tensor: tensor.cpu().tolist())
    with fused_attention(), sdpa_kernel(SDPBackend.MATH):
        torch._C._set_only_lift_cpu_tensors(True)  # a list becomes a tensor on the CPU first
        yield mode
        torch._C._set_only_lift_cpu_tensors(False)
