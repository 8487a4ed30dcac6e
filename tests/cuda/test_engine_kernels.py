"""The torch engine's Triton kernels: compiled down to machine code for the GPU, and run in Triton's interpreter."""

import os
import re
import subprocess
import sys

import pytest
import torch
import triton

from tests.commands import ROOT
from verl_ext.engines.torch.gpu.attention import attend
from verl_ext.engines.torch.gpu.matmul import grouped_matmul, matmul
from verl_ext.engines.torch.gpu.sums import sum_rows
from verl_ext.kernels.attention import AttentionOptions

ROWS = 1, 16, 65, 8192
"""Triton compiles anew for an argument that is 1, or a multiple of 16, unless it is told not to."""
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])


@pytest.fixture
def programs(gpu, triton_target, monkeypatch):
    """The distinct machine code of the launches so far."""
    programs, run = set(), triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        assert kernel.metadata.shared <= 99 << 10  # the least that any GPU with bfloat16 has
        assert not re.search(r"\b(atom\.|red\.|tf32)", kernel.asm["ptx"])
        programs.add(kernel.asm["cubin"])

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    with torch.device("meta"):
        yield programs


@each_dtype
@pytest.mark.parametrize(("outputs", "inputs"), [(151936, 1024), (50257, 100)])
def test_one_matmul_serves_every_number_of_rows(programs, dtype, outputs, inputs):
    weight, stack = torch.empty(outputs, inputs, dtype=dtype), torch.empty(8, outputs, inputs, dtype=dtype)
    for count in ROWS:
        matmul(rows := torch.empty(count, inputs, dtype=dtype), weight)
        grouped_matmul(rows, stack, torch.arange(9))
    assert len(programs) == 2


@each_dtype
@pytest.mark.parametrize("width", [1, 128, 50257])
def test_one_sum_serves_every_number_of_rows_and_every_address(programs, dtype, width):
    for offset, count in enumerate(ROWS):
        sum_rows(torch.empty(offset + count * width, dtype=dtype)[offset:].view(count, width))
    assert len(programs) == 1


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "more"),
    [
        (14, 2, 64, {}),
        (32, 8, 128, {}),
        (16, 16, 192, {}),
        (8, 4, 256, {"softcap": 50.0}),
        (2, 1, 512, {}),
        (64, 8, 64, None),
    ],
    ids=["Qwen2.5-0.5B", "Qwen3-8B", "latent", "Gemma 2", "Gemma 4", "gpt-oss"],
)
def test_one_attention_serves_every_number_of_rows_and_keys(programs, dtype, heads, kv_heads, width, more):
    options = AttentionOptions(0.1, **{"sinks": torch.empty(heads, dtype=dtype)} if more is None else more)
    stored = torch.empty(9000, 2, kv_heads, width, dtype=dtype)
    for count in ROWS:
        slots, spans = torch.arange(count), torch.zeros(count, 2, dtype=torch.int64)
        attend(torch.empty(count, heads, width, dtype=dtype), stored, slots, spans, options)
    assert len(programs) == 1


@pytest.mark.skipif(os.environ["CUDA_ARCHITECTURE"] != "90", reason="The interpreter is the same for every GPU.")
def test_in_the_interpreter():
    """It takes a process of its own, since Triton reads the variable when it is imported."""
    command = [sys.executable, "-m", "pytest", "tests/cuda/interpreted.py"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True, timeout=800)
