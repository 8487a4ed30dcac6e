"""Starting the actors of a private Ray on CPU as forks of one process, which has imported the large libraries.

That process imports while the driver does, and checks its inputs. Each actor would otherwise spend seconds on the same.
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

# Not Ray, which reads an actor's own environment as it is imported.
_LIBRARIES = "torch", "tensordict", "transformers.modeling_layers", "transformers.models.auto.tokenization_auto"


def worker_variables(settings: ClusterSettings, threads: int, trains: bool, contended: bool) -> dict[str, str]:
    own = {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    return own | process_variables(settings.device, settings.deterministic, trains, contended) | QUIET_LIBRARIES


@contextmanager
def preloading(settings: ClusterSettings, ray_options: dict[str, Any]) -> Iterator[str | None]:
    """Yield the command that stands in for Python, or None where actors may need another environment than ours."""
    is_callers_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    may_fork = settings.device == "cpu" and sys.platform == "linux"  # CUDA and macOS's libraries do not survive it
    if settings.joins or is_callers_ray or ray_options.get("runtime_env") or not may_fork:
        yield None
        return
    contended = settings.overlaps or settings.learners > 1 or settings.replicas > 1
    variables = worker_variables(settings, local_threads(), False, contended) | {"CUDA_VISIBLE_DEVICES": ""}
    with preloaded_python(_LIBRARIES, variables) as command:
        yield shlex.join(command)
