"""Saying that a run is too large for its memory, and with which settings it would fit."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from verl_ext.compat.verl.keys import ARR
from verl_ext.config.memory import GIB, Memory, estimate_memory, gib
from verl_ext.config.resolved import Resolved, resolve_config
from verl_ext.core.shape import Sizes

_BEYOND_DOUBT = 1.15  # the estimate has been within a tenth of traced peaks
Change = dict[str, Any]


def memory_problem(plan: Resolved, models: Sizes) -> str | None:
    memory = estimate_memory(plan, models)
    if memory.fits:
        return None
    longest = f"the longest sequence ({plan.max_length:,} tokens)"
    if memory.peak > memory.capacity:
        part = f"Training on {longest}" if memory.training_peak > memory.capacity else "Generating"
        sizes = f"about {gib(memory.peak)}, against {gib(memory.capacity)} {memory.capacity_source}"
        problem = f"{part} will probably not fit: it takes {sizes}."
    else:
        sizes = f"{gib(memory.longest_kv)}, against {gib(memory.kv_cache)}"
        problem = f"Beside {gib(memory.engine_weights)} of weights, {longest} will not fit in the KV cache: {sizes}."
    if change := _change_that_fits(plan, models, memory):
        return (
            f"{problem} It would fit with {' '.join(f'{key}={str(value).lower()}' for key, value in change.items())}."
        )
    return f"{problem} Lower data.max_response_length, or use more devices or {ARR}.model.lora_rank."


def is_hopeless(plan: Resolved, models: Sizes) -> bool:
    """Only if the GPUs' size is known: a CPU can swap, and a cluster's head may have no GPU."""
    rollout = plan.config.rollout
    memory = estimate_memory(plan, models)
    share = rollout.gpu_memory_utilization if rollout.name == "vllm" else 1
    too_large = memory.peak > _BEYOND_DOUBT * memory.capacity or memory.engine_weights > share * memory.capacity
    return too_large and memory.capacity_source == "a GPU"


def _change_that_fits(plan: Resolved, models: Sizes, memory: Memory) -> Change | None:
    """Of as few settings as will do."""
    changes = list(_changes(plan, models, memory))
    for chosen in (own for count in (1, 2, 3) for own in combinations(changes, count)):
        change = {key: value for own in chosen for key, value in own.items()}
        config = plan.given
        for key, value in change.items():
            config = _with(config, key.split("."), value)
        if (
            len(change) == sum(map(len, chosen))
            and estimate_memory(resolve_config(config, plan.gpus_per_node), models).fits
        ):
            return change
    return None


def _changes(plan: Resolved, models: Sizes, memory: Memory) -> Iterator[Change]:
    trainer = plan.config.trainer
    rollout, heads = plan.config.rollout, min((own.heads for own in models.policy.attention), default=1)
    if not plan.config.model.enable_gradient_checkpointing:
        yield {f"{ARR}.model.enable_gradient_checkpointing": True}
    if plan.device == "cuda" and rollout.name == "vllm":
        for size in (2, 4, 8):
            if size > rollout.tensor_model_parallel_size and heads % size == plan.gpus_per_node % size == 0:
                yield {f"{ARR}.rollout.tensor_model_parallel_size": size}
        for share in sorted(
            (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9), key=lambda own: abs(own - rollout.gpu_memory_utilization)
        ):
            yield {f"{ARR}.rollout.gpu_memory_utilization": share}
        yield {f"{ARR}.actor.fsdp_config.{name}_offload": True for name in ("param", "optimizer")}
    else:
        yield {f"{ARR}.rollout.kv_cache_gib": -(-memory.longest_kv // GIB)}
    for size in (1, 2, 4, 8):
        if size >= plan.sequence_ranks and trainer.num_learners % size == 0:
            tokens = {f"{ARR}.actor.ppo_max_token_len_per_gpu": -(-plan.max_length // size)}
            yield tokens | ({f"{ARR}.actor.ulysses_sequence_parallel_size": size} if size > plan.sequence_ranks else {})
    if plan.device == "cuda":
        yield from ({"trainer.nnodes": factor * trainer.nnodes} for factor in (2, 4))


def _with(section: Any, path: list[str], value: Any) -> Any:
    return section.model_copy(
        update={path[0]: _with(getattr(section, path[0]), path[1:], value) if path[1:] else value}
    )
