"""The parts of vLLM's front end that have no public name. `worker.py` has those that run inside vLLM's processes."""

import asyncio
from typing import Any

from verl_ext.core.internals import private


def core_processes(llm: Any) -> list[Any]:
    """Return the processes of the engine cores, for which `AsyncLLM.shutdown` does not wait."""
    return private(llm, "engine_core.resources.engine_manager.processes", "vllm")


def output_task(llm: Any) -> asyncio.Task[None] | None:
    """Return the task that reads the cores' outputs, if it has started."""
    return private(llm, "output_handler", "vllm")
