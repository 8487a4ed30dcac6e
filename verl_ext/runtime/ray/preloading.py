"""Starting the actors of a private Ray on CPU as forks of one process, which has imported the large libraries.

That process does its imports while the driver checks the run's inputs. This saves each actor several seconds.
"""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from verl_ext.config.settings import ClusterSettings
from verl_ext.kernels import process_variables
from verl_ext.processes.preloader import preloaded_python
from verl_ext.system.machine import local_threads
from verl_ext.system.variables import QUIET_LIBRARIES

# Ray itself is left out, because it reads the actor's own environment variables as it is imported.
_LIBRARIES = "torch", "tensordict", "transformers.modeling_layers", "transformers.models.auto.tokenization_auto"
# NCCL otherwise chooses among algorithms that add in different orders, some of them inside the switches. Both ends of a
# weight broadcast must agree, so every actor gets these. vLLM's own processes replace them with vLLM's choice.
_FIXED_NCCL_ORDER = {"NCCL_ALGO": "Ring", "NCCL_PROTO": "Simple", "NCCL_NVLS_ENABLE": "0", "NCCL_COLLNET_ENABLE": "0"}


def worker_variables(settings: ClusterSettings, threads: int, trains: bool, contended: bool) -> dict[str, str]:
    """Return the environment variables of an actor. `contended` says that other processes compete for its cores."""
    variables = {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if settings.device == "cuda" and settings.deterministic:
        variables |= _FIXED_NCCL_ORDER
    return variables | process_variables(settings.device, settings.deterministic, trains, contended) | QUIET_LIBRARIES


@contextmanager
def preloading(settings: ClusterSettings, ray_options: dict[str, Any]) -> Iterator[str | None]:
    """Yield the command that Ray should start actors with, or None if they cannot be forks of a process like ours."""
    is_callers_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    may_fork = settings.device == "cpu" and sys.platform == "linux"  # CUDA and macOS's libraries break in a fork.
    if settings.joins or is_callers_ray or ray_options.get("runtime_env") or not may_fork:
        yield None
        return
    contended = settings.overlaps or settings.learners > 1 or settings.replicas > 1
    variables = worker_variables(settings, local_threads(), trains=False, contended=contended)
    variables["CUDA_VISIBLE_DEVICES"] = ""
    with preloaded_python(_LIBRARIES, variables) as command:
        yield shlex.join(command)
