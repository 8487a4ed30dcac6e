"""A rough estimate of memory, from the model's config alone."""

import subprocess
from dataclasses import dataclass
from typing import Any

import psutil

from verl_ext.config.resolved import Resolved

GIB = 2**30
BYTES = {"float32": 4, "bfloat16": 2}
TRAINED = 16  # bytes a parameter: the float32 weight, its gradient and AdamW's two moments


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    parameters: int
    layers: int
    hidden: int
    intermediate: int
    kv_width: int
    """Key heads times their size."""


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on one GPU, or for one worker on CPU."""

    learner_state: float
    activations: float
    engine_weights: float
    kv_cache: float
    longest_kv: float
    """The cache that the longest sequence takes."""
    peak: float
    """On CPU, of all the workers on a node."""
    capacity: float
    capacity_source: str


def model_shape(model: Any) -> ModelShape | None:
    """None for an architecture that this estimate does not know."""
    try:
        text = model.config.get_text_config()
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        return ModelShape(
            parameters=model.num_parameters(),
            layers=text.num_hidden_layers,
            hidden=text.hidden_size,
            intermediate=getattr(text, "intermediate_size", None) or 4 * text.hidden_size,
            kv_width=head_size * (getattr(text, "num_key_value_heads", None) or text.num_attention_heads),
        )
    except (ValueError, AttributeError, RuntimeError):
        return None


def estimate_memory(plan: Resolved, shape: ModelShape) -> Memory:
    config, rollout, fsdp = plan.config, plan.config.rollout, plan.config.actor.fsdp_config
    capacity, source = _capacity(plan)
    shard = shape.parameters / plan.learner_shards
    lora = config.model.lora_rank > 0
    state = shard * ((4 if lora else TRAINED) + 4 * (plan.uses_reference and not lora) + TRAINED * plan.uses_critic)

    # Numbers that a token leaves behind for the backward pass. A sequence is never split, whatever the budget.
    layer = 10 * shape.hidden + 4 * shape.intermediate
    kept = shape.layers * shape.hidden + 2 * layer if plan.gradient_checkpointing else shape.layers * layer
    activations = max(plan.micro_batch_tokens, plan.max_length) * kept * BYTES[plan.compute_dtype]

    number = BYTES[plan.engine_dtype] / rollout.tensor_model_parallel_size
    weights = shape.parameters * number
    cache = rollout.kv_cache_gib * GIB
    if plan.device == "cuda" and plan.engine_name == "vllm":
        cache = max(0, rollout.gpu_memory_utilization * capacity - weights)

    training, generating = state + activations, weights + cache
    if plan.device == "cpu":
        training *= -(-plan.num_learners // config.trainer.nnodes)
        generating *= -(-plan.num_rollout_workers // (plan.rollout_nodes or config.trainer.nnodes))
    if plan.rollout_nodes:
        peak = max(training, generating)
    elif plan.shares_gpus and plan.engine_name == "vllm" and rollout.free_cache_engine:
        peak = max(training, generating + (0 if fsdp.param_offload and fsdp.optimizer_offload else state))
    else:
        peak = training + generating
    return Memory(
        learner_state=state,
        activations=activations,
        engine_weights=weights,
        kv_cache=cache,
        longest_kv=plan.max_length * 2 * shape.layers * shape.kv_width * number,
        peak=peak,
        capacity=capacity,
        capacity_source=source,
    )


def _capacity(plan: Resolved) -> tuple[float, str]:
    if plan.device == "cpu":
        return psutil.virtual_memory().total, "of host memory"
    try:  # asking torch would take a share of the GPU for the driver
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
        return min(map(float, answer.split())) * 2**20, "a GPU"
    except (OSError, ValueError, subprocess.SubprocessError):
        return 80 * GIB, "a GPU (assumed: none is visible)"
