"""torch's CUDA build, told that it has a GPU. Only `make check-cuda` can run these tests."""

import ctypes
import os
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

collect_ignore_glob = [] if "no_driver" in os.environ.get("LD_PRELOAD", "") else ["test_*"]

_BOTH = {"regs_per_multiprocessor": 65536, "max_threads_per_multi_processor": 2048, "max_threads_per_block": 1024}
_BOTH |= {"minor": 0, "warp_size": 32, "total_memory": 80 << 30, "shared_memory_per_block": 48 << 10, "gcnArchName": ""}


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
