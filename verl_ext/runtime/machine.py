"""What this machine has, and what a run needs of it. Nothing here initialises CUDA."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from verl_ext.config.plan import Plan

# TransferQueue's failures reach us as exceptions, and it warns on every call if it has more threads than cores.
QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "TQ_LOGGING_LEVEL": "CRITICAL",
    "TQ_NUM_THREADS": "1",
}
# By default glibc hands freed activations back to the kernel, and faults them in again a small page at a time.
REUSING_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "MALLOC_ARENA_MAX": "1",  # the arenas of other threads ignore the trim threshold
    # The caches of small blocks would pin slivers between the tensors, which wastes a quarter of a learner's memory.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


def core_count() -> int:
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(max(int(quota) // int(period), 1))
    return min(limits)


def local_threads() -> int:
    """On the user's own machine, OMP_NUM_THREADS is their wish. On a cluster's nodes it is Ray's guess."""
    wish = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(wish), 1) if wish.isdecimal() else core_count()


def kernel_environment(deterministic: bool, learner: bool = False) -> dict[str, str]:
    """What must be set before a process that computes imports torch."""
    # oneDNN compiles a kernel of half a megabyte for each row count. It and torch would each keep the last 1,024.
    kept = "48" if learner else "256"  # an engine meets the same row counts again; a learner seldom does
    caches = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": kept, "LRU_CACHE_CAPACITY": kept}
    return {"MKL_CBWR": "AUTO,STRICT" if deterministic else "AUTO", **caches}


def gpu_count() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if visible is None else min(present, sum(name not in ("", "-1") for name in visible.split(",")))


def gpus_needed(plan: Plan) -> list[int]:
    """For each node, the learners' first."""
    pool = (plan.config.rollout.n_gpus_per_node or plan.gpus_per_node) if plan.device == "cuda" else 0
    return [plan.gpus_per_node] * plan.config.trainer.nnodes + [pool] * plan.rollout_nodes


def shortfall(plan: Plan, gpus_here: int) -> str | None:
    """Say what a run on this machine alone would lack. A rollout pool may be this machine's other GPUs."""
    needed = gpus_needed(plan)
    nodes = len(needed) - (plan.device == "cuda" and plan.rollout_nodes == 1)
    if nodes == 1 and sum(needed) <= gpus_here:
        return None
    return (
        f"The run needs {nodes} node(s) and {sum(needed)} GPU(s); available: this machine, with {gpus_here} GPU(s). "
        "Lower trainer.nnodes and trainer.n_gpus_per_node, set trainer.device=cpu, or give a cluster in RAY_ADDRESS."
    )
