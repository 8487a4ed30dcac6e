"""The private names of torch that weight transfer between GPUs needs. A missing one is a clear error."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from verl_ext.core.private_api import private_attribute


def nccl_options(timeout: timedelta) -> Any:
    """Return the options for a `ProcessGroupNCCL` with this timeout."""
    options = dist.ProcessGroupNCCL.Options()
    private_attribute(options, "_timeout", "torch")
    options._timeout = timeout
    return options


def set_allocator_settings(settings: str) -> None:
    """Change, in a running process, what `PYTORCH_CUDA_ALLOC_CONF` sets at its start."""
    private_attribute("torch._C", "_accelerator_setAllocatorSettings", "torch")(settings)
