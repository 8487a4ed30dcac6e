"""An estimate of the memory that a run takes, from the sizes of its models."""

import math
from dataclasses import dataclass
from functools import cache

import psutil

from verl_ext.config.resolved import Resolved
from verl_ext.core.shape import ModelShape, Sizes
from verl_ext.system.machine import query_gpus

GIB = 2**30
BYTES = {"float32": 4, "bfloat16": 2}
_CONTEXT = 0.6 * GIB  # CUDA's, with its kernels and cuBLAS's workspace, in each process on a GPU
_COMMUNICATOR = 0.5 * GIB  # NCCL's buffers, for each group of ranks
_ENGINE_WORKSPACE = 2 * GIB  # vLLM's activations and CUDA graphs, which it takes out of its share
_LOGITS_AT_ONCE = 1 << 27


@dataclass(frozen=True, kw_only=True)
class Memory:
    """An estimate of what a run takes, in bytes on one GPU, or for one worker on CPU."""

    learner_state: float
    activations: float
    """These include the weights that a pass gathers, and their gradients."""
    overhead: float
    """CUDA contexts, NCCL's buffers and the weights on their way to the engines."""
    engine_weights: float
    kv_cache: float
    longest_kv: float
    """The cache that the longest sequence takes."""
    training_peak: float
    generating_peak: float
    capacity: float
    capacity_source: str

    @property
    def peak(self) -> float:
        """The larger of the two peaks. On CPU, they count all the workers on a node."""
        return max(self.training_peak, self.generating_peak)

    @property
    def shortfall(self) -> float:
        """The bytes by which the two peaks and the longest sequence's cache exceed their room; 0 if the run fits."""
        excesses = self.training_peak - self.capacity, self.generating_peak - self.capacity
        return sum(max(excess, 0) for excess in (*excesses, self.longest_kv - self.kv_cache))


def estimate_memory(plan: Resolved, sizes: Sizes) -> Memory:
    actor = plan.config.actor
    config, rollout, fsdp, shape = plan.config, plan.config.rollout, actor.fsdp_config, sizes.policy
    capacity, source = _capacity(plan.device)
    persistent, gradients = _learner_state(plan, shape)
    persistent += sizes.frozen_parameters * BYTES[actor.fsdp_config.dtype] / plan.learner_shards
    activations, overhead = _activations(plan, shape), _overhead(plan, shape)
    split = rollout.tensor_model_parallel_size
    weights = shape.parameters * (1 if rollout.quantization else BYTES[rollout.dtype]) / split
    cached_per_token = sum(2 * math.ceil(layer.key_heads / split) * layer.width for layer in shape.attention)
    longest_kv = plan.max_length * cached_per_token * BYTES[rollout.dtype]
    cache = rollout.kv_cache_gib * GIB
    generating = weights + cache
    if plan.device == "cuda" and rollout.name == "vllm":
        cache = max(0, rollout.gpu_memory_utilization * capacity - weights - _ENGINE_WORKSPACE)
        generating = weights + cache + _ENGINE_WORKSPACE
    reward_model = (
        0 if plan.reward_nodes else sizes.reward_model_parameters * BYTES[plan.config.reward.reward_model.rollout.dtype]
    )
    training, generating = persistent + gradients + activations, generating + reward_model
    if plan.device == "cpu":
        training *= math.ceil(plan.config.trainer.num_learners / config.trainer.nnodes)
        generating *= math.ceil(rollout.num_workers / (rollout.nnodes or config.trainer.nnodes))
    if plan.shares_gpus and rollout.name == "vllm" and rollout.free_cache_engine:
        generating += 0 if fsdp.param_offload and fsdp.optimizer_offload else persistent
        training += 0 if config.reward.reward_model.rollout.free_cache_engine else reward_model
    elif not rollout.nnodes:
        training = generating = training + generating
    return Memory(
        learner_state=persistent + gradients,
        activations=activations,
        overhead=overhead,
        engine_weights=weights,
        kv_cache=cache,
        longest_kv=longest_kv,
        training_peak=training + overhead,
        generating_peak=generating + overhead,
        capacity=capacity,
        capacity_source=source,
    )


def _learner_state(plan: Resolved, shape: ModelShape) -> tuple[float, float]:
    """Return the bytes that stay between updates (weights and optimizer state), and those of the gradients."""
    actor = plan.config.actor
    master, frozen = BYTES[actor.fsdp_config.model_dtype], BYTES[actor.fsdp_config.dtype]
    rank, whole = plan.config.model.lora_rank, shape.parameters
    trained = (rank * shape.linear_widths if rank else whole) + whole * plan.uses_critic
    untrained = whole * (bool(rank) or (plan.uses_reference and not plan.has_separate_reference))
    kept = untrained * (master if plan.config.ref.update_freq else frozen) + trained * 3 * master  # with two moments
    return kept / plan.learner_shards, trained * master / plan.learner_shards


def _activations(plan: Resolved, shape: ModelShape) -> float:
    actor = plan.config.actor
    size = BYTES[actor.fsdp_config.dtype]
    tokens = max(actor.ppo_max_token_len_per_gpu, plan.max_length / plan.sequence_ranks)
    layer = 10 * shape.hidden + 4 * shape.intermediate  # numbers that a token leaves behind for the backward pass
    kept = tokens * size * shape.layers * (shape.hidden if plan.config.model.enable_gradient_checkpointing else layer)
    in_a_block = (
        tokens * size * (layer + 2 * shape.intermediate) if plan.config.model.enable_gradient_checkpointing else 0
    )
    in_the_head = 10 * min(_LOGITS_AT_ONCE, tokens * shape.vocabulary) + 6 * shape.vocabulary * shape.hidden
    if plan.device == "cpu" and plan.config.trainer.num_learners == 1:
        return kept + max(in_a_block, in_the_head)
    # FSDP keeps what is outside the blocks whole, gathers a block ahead, and reduces gradients in float32.
    in_a_block += shape.largest_block * (3 * size + 4) + shape.vocabulary * shape.hidden * size
    at_the_end = shape.outside_blocks * (size + 4) + shape.largest_block * 4
    return shape.outside_blocks * size + max(kept + in_a_block, kept + in_the_head, at_the_end)


def _overhead(plan: Resolved, shape: ModelShape) -> float:
    trainer, rollout = plan.config.trainer, plan.config.rollout
    if plan.device == "cpu":
        return 0
    rollout, staleness = plan.config.rollout, trainer.max_staleness
    processes = 1 if plan.is_local else 3 if plan.shares_gpus else 2  # the learner, the rollout worker and vLLM's
    groups = (
        (trainer.num_learners > 1) + (plan.sequence_ranks > 1) + (plan.gpus_per_replica > 1 or not plan.shares_gpus)
    )
    sent = BYTES[rollout.dtype] * (plan.config.model.lora_rank * shape.linear_widths or shape.parameters)
    bucket = min(sent, max(rollout.weight_bucket_mib * 2**20, BYTES[rollout.dtype] * shape.vocabulary * shape.hidden))
    versions = (staleness + 1) * sent / plan.learner_shards if staleness else 0
    return processes * _CONTEXT + groups * _COMMUNICATOR + 2 * bucket + versions


@cache
def _capacity(device: str) -> tuple[float, str]:
    if device == "cpu":
        return psutil.virtual_memory().total, "of host memory"
    if sizes := [int(size) for size in query_gpus("memory.total") if size.isdecimal()]:
        return min(sizes) * 2**20, "a GPU"
    return 80 * GIB, "a GPU (assumed: none is visible)"


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"
