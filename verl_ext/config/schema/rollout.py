"""The keys under `actor_rollout_ref.rollout`."""

from typing import Any, Literal

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from verl_ext.config.schema.base import Precision, Section, TopK, TopP


class ValSampling(Section):
    n: PositiveInt = 1
    """Answers a validation prompt."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    top_p: TopP = 1.0
    """Nucleus mass."""
    top_k: TopK = -1
    """Keep so many tokens; -1 or 0 keeps all."""


class EngineKwargs(Section):
    vllm: dict[str, Any] = {}
    """Further arguments of vLLM's engine."""


class Rollout(Section):
    name: Literal["auto", "vllm", "torch"] = "auto"
    """The engine. Auto: vLLM on GPUs, else torch."""
    n: PositiveInt = 16
    """Answers a prompt."""
    temperature: PositiveFloat = 1.0
    """Scales the logits, in sampling and in training."""
    top_p: TopP = 1.0
    """Nucleus mass."""
    top_k: TopK = -1
    """Keep so many tokens; -1 or 0 keeps all."""
    ignore_eos: bool = False
    """Always generate `data.max_response_length` tokens."""
    seed: NonNegativeInt | None = None
    """Seed of sampling alone. Null: `trainer.seed`."""
    val_kwargs: ValSampling = ValSampling()
    dtype: Precision = "auto"
    """The engine's precision. Auto: bfloat16 on GPUs, float32 on CPU."""
    num_workers: PositiveInt | None = None
    """Engine replicas. Null: as many as the GPUs hold, 1 on CPU."""
    tensor_model_parallel_size: PositiveInt = 1
    """GPUs over which vLLM splits each layer."""
    data_parallel_size: PositiveInt = 1
    """vLLM's data-parallel ranks in one replica, which then takes this times `tensor_model_parallel_size` GPUs."""
    expert_parallel_size: PositiveInt = 1
    """1, or all the GPUs of a replica: vLLM then gives each of them whole experts."""
    quantization: str | None = None
    """vLLM quantises the weights that it is sent, as with `fp8`."""
    nnodes: NonNegativeInt = 0
    """Nodes of a pool for rollout alone; 0 colocates it with the learners."""
    n_gpus_per_node: PositiveInt | None = None
    """GPUs on each node of that pool. Null: as `trainer.n_gpus_per_node`."""
    max_num_seqs: PositiveInt | None = None
    """Answers that a replica generates at once. Null: 256 on GPUs, 96 on CPU."""
    max_num_batched_tokens: PositiveInt = 8192
    """Tokens in one forward pass of the engine."""
    kv_cache_gib: PositiveFloat = 2.0
    """Size of the KV cache of the torch engine, and of vLLM on CPU."""
    gpu_memory_utilization: TopP = 0.5
    """Share of a GPU's memory that vLLM takes."""
    enable_chunked_prefill: bool = True
    """vLLM's option."""
    enable_prefix_caching: bool = True
    """Compute and store a shared prefix once."""
    enforce_eager: bool = False
    """Turn vLLM's CUDA graphs off."""
    free_cache_engine: bool = True
    """While an engine waits for the update, a colocated vLLM sleeps (GPUs) and the torch engine frees its memory."""
    weight_bucket_mib: PositiveInt = 256
    """Weights travel and are exported in pieces of this size, or of one tensor if larger."""
    engine_kwargs: EngineKwargs = EngineKwargs()
