"""Counting the cores and GPUs of this machine, without initialising CUDA."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil


def core_count() -> int:
    """Return the number of physical cores that this process may use, within its affinity and its cgroup's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()  # "200000 100000" is two cores
        limits.append(max(int(quota) // int(period), 1))
    return min(limits)


def local_threads() -> int:
    """Return how many threads to compute on: OMP_NUM_THREADS if it is set, else one for each core.

    Use this only on the user's own machine. On a cluster's nodes, it is Ray that sets the variable.
    """
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(requested), 1) if requested.isdecimal() else core_count()


def gpu_count() -> int:
    """Return the number of GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    present = len(query_gpus("name"))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    listed = [name for name in visible.split(",") if name not in ("", "-1")]
    return min(present, len(listed))


def query_gpus(fields: str) -> list[str]:
    """Return nvidia-smi's line with these fields for each GPU. Asking torch would take GPU memory for this process."""
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
