"""The parts of vLLM's front end that have no public name. `worker.py` has those that run inside vLLM's processes."""

import asyncio
from typing import Any

from verl_ext.core.private_api import private_attribute


def core_processes(llm: Any) -> list[Any]:
    """Return the processes of the engine cores, for which `AsyncLLM.shutdown` does not wait."""
    owner = llm
    for name in ("engine_core", "resources", "engine_manager", "processes"):
        owner = private_attribute(owner, name, "vllm")
    return owner


def output_task(llm: Any) -> asyncio.Task[None] | None:
    """Return the task that reads the cores' outputs, if it has started."""
    return private_attribute(llm, "output_handler", "vllm")
