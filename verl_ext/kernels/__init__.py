"""The operations whose best form depends on the device. The learner's tuning for CPUs lies in `cpu/`."""

from typing import TYPE_CHECKING

from verl_ext.kernels.cpu.environment import cpu_variables

if TYPE_CHECKING:  # `process_variables` must be usable before torch is imported
    from verl_ext.kernels.base import Kernels


def kernels_for(device: str) -> "Kernels":
    """Return new kernels for this device. Each network needs its own, since they remember what they have tuned."""
    from verl_ext.kernels.base import Kernels
    from verl_ext.kernels.cpu.kernels import CpuKernels

    return CpuKernels() if device == "cpu" else Kernels()


def process_variables(device: str, deterministic: bool, trains: bool, contended: bool) -> dict[str, str]:
    """Return the environment variables that a worker process must have before it imports torch.

    `trains` is true for a learner. `contended` means that generation and training use the same cores at once.
    """
    if device == "cpu":
        return cpu_variables(deterministic, trains, contended)
    # cuBLAS repeats its results only with a workspace of fixed size.
    variables = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if deterministic else {}
    # Micro-batches of varying sizes would fragment the memory. Only learners get this, since vLLM's sleep refuses it.
    return variables | ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if trains else {})
