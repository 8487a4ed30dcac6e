"""Describes the hardware, the versions, and the machine's matmul speed at this moment."""

import platform
import time
from functools import partial
from importlib import metadata, util
from pathlib import Path
from typing import Any

import psutil

from verl_ext.system.machine import gpu_count, local_threads

_SHAPES = (2048, 2048, 2048), (1536, 576, 1536), (1536, 1536, 576)


def has_vllm() -> bool:
    return util.find_spec("vllm") is not None


def has_bfloat16() -> dict[str, bool]:
    from verl_ext.kernels import bfloat16

    return {"found": bool(gpu_count()) or bfloat16.has_instructions()}


def describe() -> dict[str, Any]:
    import torch

    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    extensions = [kind.upper() for kind in ("avx512_bf16", "amx_bf16") if torch.cpu.get_capabilities().get(kind)]
    instructions = ", ".join([torch.backends.cpu.get_cpu_capability(), *extensions])
    hardware = f"{local_threads()} cores of {name} ({instructions})"
    hardware += f", {psutil.virtual_memory().total / 2**30:.0f} GiB"
    hardware += f", one {torch.cuda.get_device_name()}" if gpu_count() else ", no GPU"
    versions = {"Python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("verl-ext", "torch", "transformers", "ray")}
    return {"hardware": hardware, "versions": versions, "peak_flops": _peak_flops()}


def stolen_share(since: Any) -> float:
    """Return the share of CPU time that a virtual machine's host gave to others since these `cpu_times`."""
    now = psutil.cpu_times()
    return (getattr(now, "steal", 0) - getattr(since, "steal", 0)) / (sum(now) - sum(since))


def _peak_flops() -> float:
    """Return the best float32 rate of a large square matmul and of the model's two largest shapes.

    On a CPU both MKL and oneDNN are tried, since one may be twice as fast as the other.
    """
    import torch

    from verl_ext.engines.torch.invariant_layers import PrepackedMatmul

    device, scale = ("cuda", 4) if gpu_count() else ("cpu", 1)
    best = 0.0
    for shape in _SHAPES:
        rows, inner, columns = (scale * size for size in shape)
        left, right, result = (
            torch.rand(*s, device=device) for s in ((rows, inner), (inner, columns), (rows, columns))
        )
        matmuls = [partial(torch.mm, mat2=right, out=result)]
        if device == "cpu" and torch.backends.mkldnn.is_available():
            matmuls.append(PrepackedMatmul(right.T))
        for matmul in 8 * matmuls:
            started = time.perf_counter()
            matmul(left)[0, 0].item()  # reading a value waits for the GPU
            best = max(best, 2 * rows * inner * columns / (time.perf_counter() - started))
    return best
