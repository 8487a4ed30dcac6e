"""The learner's attention, compiled down to machine code for the GPU, forward and backward. None of it is executed."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from functorch.compile import make_boxed_func
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, scheduler
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget

from tests.samples import sequence
from verl_ext.kernels import flex_attention
from verl_ext.kernels.attention import AttentionOptions, Window
from verl_ext.kernels.prefix_tree import PrefixTree

CUDA = torch.device("cuda", 0)


@pytest.fixture
def built(gpu, monkeypatch):
    """The graphs that Dynamo has traced, and the names of the kernels that have become machine code."""
    built, target = SimpleNamespace(graphs=0, kernels=[]), GPUTarget("cuda", 10 * gpu.major, 32)

    def to_machine_code(kernel, *_, **__):
        if not kernel.compile_results:
            kernel.configs = kernel.configs[:1]
            kernel._precompile_worker()
            [result] = kernel.compile_results
            assert result.kernel.asm["cubin"] and result.kernel.metadata.shared <= gpu.shared_memory_per_block_optin
            built.kernels.append(kernel.fn.__name__)

    def compile_but_run_the_graph(graph, inputs, **options):
        uncompiled = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        compile_fx.compile_fx_inner(graph, inputs, **options)
        return make_boxed_func(uncompiled.forward)

    def backend(graph, inputs):
        built.graphs += 1
        return compile_fx.compile_fx(graph, inputs, inner_compile=compile_but_run_the_graph)

    driver = {"get_current_target": target, "get_current_device": 0, "get_active_torch_device": CUDA}
    triton.runtime.driver.set_active(
        SimpleNamespace(**{name: lambda value=value: value for name, value in driver.items()})
    )
    for owner in (CudaInterface, CudaInterface.Worker):
        monkeypatch.setattr(owner, "get_device_properties", lambda *_: gpu)
    monkeypatch.setattr(CudaInterface, "is_bf16_supported", torch.cuda.is_bf16_supported)
    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda: True)
    monkeypatch.setattr(scheduler, "has_triton", lambda: True)
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    monkeypatch.setattr(triton_heuristics.CachingAutotuner, "precompile", to_machine_code)
    compile_as_asked = torch.compile
    monkeypatch.setattr(torch, "compile", lambda code, **options: compile_as_asked(code, backend=backend, **options))
    flex_attention.compiled.cache_clear()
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


def attend(nodes, heads, key_heads, width, learns=(True, True, True), dtype=torch.bfloat16, **options):
    tree = PrefixTree([sequence(np.arange(1), np.arange(nodes))])
    parts = [
        torch.empty(1, nodes, count, width, device=CUDA, dtype=dtype, requires_grad=is_trained).transpose(1, 2)
        for count, is_trained in zip((heads, key_heads, key_heads), learns, strict=True)
    ]
    with torch.set_grad_enabled(any(learns)):
        output = flex_attention.FlexAttention(tree, CUDA)(*parts, AttentionOptions(width**-0.5, **options))
    assert output.shape == (1, nodes, heads, width)
    if any(learns):
        [gradient] = torch.autograd.grad(output.sum(), parts[0])
        assert gradient.shape == parts[0].shape


def test_every_length_compiles_and_there_are_two_graphs_for_each_doubling(built):
    """With Qwen3-8B's heads. Twelve graphs are more than Dynamo would keep by itself."""
    for nodes in (1, 9, 32, 33, 64, 127, 128, 129, 1024, 1025, 3000, 4097, 16384, 22527):
        for learns in ((False, False, False), (True, True, True), (True, False, True)):  # the last as under LoRA
            attend(nodes, 32, 8, 128, learns)
        attend(nodes, 32, 8, 128, window=Window(512))
    assert built.graphs == 12
    assert sum("flex_attention_backward" in name and "_tem_" in name for name in built.kernels) == 6


@pytest.mark.parametrize(
    ("heads", "more"),
    [
        ((14, 2, 64), {}),
        ((28, 4, 128), {}),
        ((20, 4, 128), {}),
        ((5, 1, 128), {}),
        ((16, 16, 192), {}),
        ((8, 4, 256), {"softcap": 50.0}),
        ((2, 1, 512), {}),
        ((64, 8, 64), {"sinks": True}),
        ((9, 3, 64), {"dtype": torch.float32}),
    ],
    ids=["Qwen2.5-0.5B", "7B", "32B over 2", "32B over 8", "latent", "Gemma 2", "Gemma 4", "gpt-oss", "float32"],
)
def test_a_layout_of_heads_compiles(built, heads, more):
    if "sinks" in more:
        more = {"sinks": torch.empty(heads[0], device=CUDA, requires_grad=True)}
    attend(100, *heads, learns=(False, False, False), **more)
    attend(5000, *heads, **more)
    assert sum("_tem_" in name for name in built.kernels) == 3
