"""What this machine has. Nothing here initialises CUDA."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil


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


def gpu_count() -> int:
    present, visible = len(ask_gpus("name")), os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if visible is None else min(present, sum(name not in ("", "-1") for name in visible.split(",")))


def ask_gpus(fields: str) -> list[str]:
    """A line of nvidia-smi's for each GPU. Asking torch would take a share of one for this process."""
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
