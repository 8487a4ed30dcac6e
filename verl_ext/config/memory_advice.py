"""The warning that a run is too large for its memory, with settings under which it would fit.

It never forbids a run, because no GPU has confirmed the estimate.
"""

import math
from collections.abc import Iterator
from typing import Any

from verl_ext.compat.verl.keys import ARR
from verl_ext.config.memory import GIB, Memory, estimate_memory, gib
from verl_ext.config.resolved import Resolved, resolve_config
from verl_ext.core.shape import Sizes

Overrides = dict[str, Any]


def memory_problem(plan: Resolved, models: Sizes) -> str | None:
    """Say what does not fit and what to change. None if the run fits."""
    memory = estimate_memory(plan, models)
    if not memory.shortfall:
        return None
    longest = f"the longest sequence ({plan.max_length:,} tokens)"
    if memory.peak > memory.capacity:
        part = f"Training on {longest}" if memory.training_peak > memory.capacity else "Generating"
        sizes = f"about {gib(memory.peak)}, against {gib(memory.capacity)} {memory.capacity_source}"
        problem = f"{part} will probably not fit: it takes {sizes}."
    else:
        sizes = f"{gib(memory.longest_kv)}, against {gib(memory.kv_cache)}"
        problem = f"Beside {gib(memory.engine_weights)} of weights, {longest} will not fit in the KV cache: {sizes}."
    if overrides := _overrides_that_fit(plan, models, memory):
        arguments = " ".join(f"{key}={str(value).lower()}" for key, value in overrides.items())
        return f"{problem} It would fit with {arguments}."
    if memory.training_peak <= memory.capacity and plan.device == "cuda":
        return f"{problem} Spread the engine over more GPUs, or set {ARR}.rollout.quantization=fp8."
    return f"{problem} Lower data.max_response_length, or use more devices or {ARR}.model.lora_rank."


def _overrides_that_fit(plan: Resolved, models: Sizes, memory: Memory) -> Overrides | None:
    """Try the remedies in turn, and keep each one that helps, until the run fits."""
    kept, shortfall = Overrides(), memory.shortfall
    for remedy in 2 * list(_remedies(plan, models, memory)):  # one may help only once a later one has made room
        changed = resolve_config(plan.given.replace(**(kept | remedy)), plan.gpus_per_node)
        if (left := estimate_memory(changed, models).shortfall) < shortfall:
            kept, shortfall = kept | remedy, left
        if not shortfall:
            return kept
    return None


def _remedies(plan: Resolved, models: Sizes, memory: Memory) -> Iterator[Overrides]:
    """Changes that may save memory, the cheapest first."""
    config = plan.config
    yield {f"{ARR}.model.enable_gradient_checkpointing": True}
    if plan.device == "cuda" and config.rollout.name == "vllm":
        heads = min((layer.heads for layer in models.policy.attention), default=1)
        for size in (2, 4, 8):
            if heads % size == 0 and plan.gpus_per_node % size == 0:
                yield {f"{ARR}.rollout.tensor_model_parallel_size": size}
        for share in (0.5, 0.6, 0.4, 0.7, 0.3, 0.8, 0.9):
            yield {f"{ARR}.rollout.gpu_memory_utilization": share}
        yield {f"{ARR}.actor.fsdp_config.{name}_offload": True for name in ("param", "optimizer")}
    else:
        yield {f"{ARR}.rollout.kv_cache_gib": math.ceil(memory.longest_kv / GIB)}
    for size in (1, 2, 4, 8):  # the smallest micro-batch that holds the longest sequence, split over ever more ranks
        if size >= plan.sequence_ranks and config.trainer.num_learners % size == 0:
            remedy = {f"{ARR}.actor.ppo_max_token_len_per_gpu": math.ceil(plan.max_length / size)}
            if size > plan.sequence_ranks:
                remedy[f"{ARR}.actor.ulysses_sequence_parallel_size"] = size
            yield remedy
    if plan.device == "cuda":
        yield from ({"trainer.nnodes": factor * config.trainer.nnodes} for factor in (2, 4))
