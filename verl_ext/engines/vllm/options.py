"""Translating our settings for vLLM: its engine arguments, environment variables and sampling parameters."""

import math
import os
from typing import Any

from verl_ext.config.settings import EngineSettings
from verl_ext.core.errors import UserError
from verl_ext.core.hub import split_revision
from verl_ext.engines.base import Request
from verl_ext.models.checkpoint_layout import empty_model
from verl_ext.models.config import changed_fields, load_model_config
from verl_ext.models.layers import decoder_of, expert_layer_numbers, is_wrapper, mixers_of
from verl_ext.system.versions import vllm_release

OWNER_VARIABLE = "VERL_EXT_VLLM_OWNER"  # holds the pid of the process that starts vLLM; see `worker.exit_with`
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM sizes its adapter slot to one of these
TRANSFER_BACKENDS = {"cpu": "verl_ext_shared_memory", "cuda": "verl_ext_packed_ipc"}  # `worker.py` registers them
_FIRST_WITH_ONE_RUNNER = 0, 34  # it has only Model Runner V2, and a choice of ways to reload weights
_RECURRENT_SLOTS = 256  # vLLM refuses to start unless its cache has a recurrent state for every slot
_MIB = 2**20
_GREEDY_BY_TOP_K = {"temperature": 1.0, "top_k": 1}
_ROOM_FOR_TIES = 16  # vLLM keeps every token that ties with the k-th
_TOP_LOG_PROBS_PER_REQUEST = 1 << 16  # about 8 MB


def engine_arguments(settings: EngineSettings) -> dict[str, Any]:
    """Return the arguments of `AsyncEngineArgs`."""
    model, extra_arguments = settings.model, settings.engine_kwargs.vllm
    name, revision = split_revision(model.path)
    arguments: dict[str, Any] = {
        "model": name,
        "revision": revision,
        "trust_remote_code": model.trust_remote_code,
        "hf_overrides": changed_fields(model.path, model.trust_remote_code, model.override_config),
        "dtype": settings.dtype,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # not the sampling defaults that the model ships
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": -1,  # no limit, since sampling masks may be read from them
        "scheduling_policy": "priority",
        "max_model_len": model.max_length,
        "max_num_seqs": settings.max_num_seqs,
        "max_num_batched_tokens": max(settings.max_num_batched_tokens, settings.max_num_seqs),
        "enable_chunked_prefill": settings.enable_chunked_prefill,
        "enable_prefix_caching": settings.enable_prefix_caching,
        "tensor_parallel_size": settings.tensor_model_parallel_size,
        "distributed_executor_backend": "mp" if settings.tensor_model_parallel_size > 1 else "uni",
        "worker_extension_cls": "verl_ext.engines.vllm.worker.WeightAudit",
        "weight_transfer_config": {"backend": TRANSFER_BACKENDS[settings.device]},
        "use_tqdm_on_load": False,
    }
    splits_experts = settings.expert_parallel_size > 1
    if settings.data_parallel_size > 1 or splits_experts:
        arguments |= {"data_parallel_size": settings.data_parallel_size, "enable_expert_parallel": splits_experts}
    if settings.quantization:
        arguments["quantization"] = settings.quantization
    config = load_model_config(model.path, model.trust_remote_code, model.override_config)
    empty = empty_model(config, model.trust_remote_code)
    mixers = mixers_of(empty).values()
    if replayed_layers(settings):
        arguments["enable_return_routed_experts"] = True
    _state_implied_fields(arguments["hf_overrides"], empty, bool(model.reads_images))
    if model.reads_images:
        arguments |= {
            # vLLM's processor needs these two. It makes the largest image, for which memory is then set aside.
            "skip_tokenizer_init": False,
            "mm_processor_kwargs": model.processor_kwargs,
            "limit_mm_per_prompt": {"image": settings.limit_images or model.max_length, "video": 0, "audio": 0},
            "mm_processor_cache_gb": model.image_cache_mib / 1024,
            "mm_device_do_normalize": False,  # our pixels are normalised already
            "skip_mm_profiling": settings.device == "cpu",  # where the KV cache has a given size
        }
    elif is_wrapper(config):
        arguments["language_model_only"] = True
    takes_adapters = model.lora_rank and not model.merges_lora
    # Skip loading weights that are about to be replaced. Not with a draft model: it would get dummy weights too.
    if settings.awaits_weights and not takes_adapters and not extra_arguments.get("speculative_config"):
        arguments["load_format"] = "dummy"
    if takes_adapters:
        max_rank = next((rank for rank in LORA_RANKS if rank >= model.lora_rank), model.lora_rank)
        arguments |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": max_rank}
    if settings.device == "cuda":
        arguments |= {
            "gpu_memory_utilization": settings.gpu_memory_utilization,
            "enforce_eager": settings.enforce_eager,
            "enable_sleep_mode": settings.shares_gpus and settings.free_cache_engine,
        }
        if settings.has_default_slots:  # given None, vLLM chooses by the GPU
            arguments["max_num_seqs"] = _RECURRENT_SLOTS if mixers else None
    else:
        arguments |= {
            "kv_cache_memory_bytes": settings.kv_cache_bytes,
            "enforce_eager": True,
            "block_size": 32,  # only whole blocks are shared, and the default of 128 exceeds many prompts
        }
    arguments |= extra_arguments
    if settings.device == "cpu":
        # After a partial prefill vLLM rewinds the request's generator, which a CPU generator cannot do.
        arguments |= {"enable_chunked_prefill": False, "long_prefill_token_threshold": 0}
        if mixers:  # vLLM caches a recurrent state only at the end of a prefill chunk
            arguments["enable_prefix_caching"] = False
        has_linear_attention = any(hasattr(mixer, "head_k_dim") for mixer in mixers)
        if has_linear_attention and settings.dtype != "bfloat16":
            raise UserError(
                "On CPU, vLLM runs this model's linear attention in bfloat16 only. Set "
                "actor_rollout_ref.rollout.dtype=bfloat16, or actor_rollout_ref.rollout.name=torch."
            )
    if not arguments["enable_chunked_prefill"]:
        arguments["max_num_batched_tokens"] = max(arguments["max_num_batched_tokens"], arguments["max_model_len"])
    return arguments


def _state_implied_fields(overrides: dict[str, Any], model: Any, reads_images: bool) -> None:
    """Add to the config's overrides what transformers knows by the family, and vLLM only if the config says it."""
    family = model.config.model_type
    if family == "glm4v":
        overrides.setdefault("text_config", {})["attention_bias"] = True
    rotary = next((part for part in model.modules() if hasattr(part, "mrope_section")), None)
    if reads_images and rotary:  # how three-row positions divide the frequencies; in text, all three are equal
        rope = overrides.setdefault("text_config", {}).setdefault("rope_parameters", {})
        rope |= {"mrope_section": list(rotary.mrope_section), "mrope_interleaved": family.startswith("qwen3")}


def replayed_layers(settings: EngineSettings) -> list[int]:
    """Return the numbers of the layers whose routing vLLM must return: none without R3, or without experts."""
    if not settings.records_routing:
        return []
    model = settings.model
    config = load_model_config(model.path, model.trust_remote_code, model.override_config)
    return expert_layer_numbers(decoder_of(empty_model(config, model.trust_remote_code)))


def environment(settings: EngineSettings, threads: int) -> dict[str, str]:
    """Return the environment variables for vLLM's processes. The user's own values override the `defaults` only."""
    defaults = {
        # On GPUs, vLLM's warnings tell of missing kernels and slow fallbacks. On CPU, `engine_notes` has what matters.
        "VLLM_LOGGING_LEVEL": "WARNING" if settings.device == "cuda" else "ERROR",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "PYTHONWARNINGS": "ignore::FutureWarning",
    }
    required = {
        OWNER_VARIABLE: str(os.getpid()),
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # A replica never spans nodes. Left to find its own address, vLLM probes a public one.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": str(max(1, threads // settings.tensor_model_parallel_size)),
    }
    if settings.device == "cuda" and settings.deterministic:
        required["VLLM_BATCH_INVARIANT"] = "1"
    if (vllm_release() or _FIRST_WITH_ONE_RUNNER) >= _FIRST_WITH_ONE_RUNNER:
        # Only then can `unloaded_tensors` tell what is missing. vLLM's own check skips the update after dummy weights.
        required["VLLM_RELOAD_MODE"] = "layerwise"
    elif settings.device == "cpu":
        required["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # the newer runner needs Triton's CPU backend
    if settings.device == "cpu":
        required |= {
            "VLLM_BATCH_INVARIANT": "0",  # its kernels are for GPUs
            "MKL_NUM_THREADS": required["OMP_NUM_THREADS"],
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # every replica would pin itself to the same cores
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # keeps the worker inside the core: one process less, no polling
            "TORCH_COMPILE_DISABLE": "1",  # even in eager mode the sampler would call a C++ compiler
        }
        # Let glibc reuse activations' memory instead of faulting it in on every step.
        defaults |= {"MALLOC_MMAP_THRESHOLD_": str(32 * _MIB), "MALLOC_TRIM_THRESHOLD_": str(256 * _MIB)}
        # The cores are shared: a thread that spins for long keeps the one it waits for from running.
        defaults["GOMP_SPINCOUNT"] = "5000"
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | required


def may_return_masks(settings: EngineSettings) -> bool:
    """Return whether to use vLLM's own sampling masks, if its runner has them.

    vLLM then returns masks for every request. Validation that samples without truncation would get the whole vocabulary
    for each token, so that rules them out.
    """
    validation = settings.validation_sampling(max_tokens=1)
    return settings.records_masks and (validation.is_truncated or not validation.temperature)


def sampling_arguments(request: Request, vocab_size: int, returns_masks: bool) -> dict[str, Any]:
    """Return the arguments of `SamplingParams`. `returns_masks` says whether vLLM's own sampling masks are on."""
    sampling = request.sampling
    arguments: dict[str, Any] = {
        "n": 1,
        "seed": request.seed % 2**63,
        "max_tokens": sampling.max_tokens,
        "min_tokens": 0,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": max(sampling.top_k, 0),
        "min_p": sampling.min_p,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "repetition_penalty": 1.0,
        "ignore_eos": True,  # the model's own stop ids; ours still apply
        "stop_token_ids": list(sampling.stop_ids),
        "logprobs": 0,  # the sampled token's alone
        "flat_logprobs": True,
        "detokenize": False,
        # An engine that returns routed experts does so for every request, and one that needs none skips its prompt's.
        "routed_experts_prompt_start": request.recorded if sampling.records_routing else len(request.prompt) - 1,
    }
    if sampling.banned_ids:  # applied before temperature and truncation, so log-probs are normalised without them
        arguments["logit_bias"] = dict.fromkeys(sampling.banned_ids, -math.inf)
    if returns_masks:  # vLLM then refuses a request that is greedy or has no top_k, so ask for an equivalent one
        if not sampling.temperature:
            arguments |= _GREEDY_BY_TOP_K
        elif not arguments["top_k"]:
            arguments["top_k"] = vocab_size
    elif sampling.records_mask:
        # The mask will be read from the top log-probs. Ask for more than top_k of them, to catch the ties.
        count = min(sampling.top_k + sampling.top_k // 4 + _ROOM_FOR_TIES, vocab_size)
        # vLLM holds them as Python objects until the request ends, so a long answer is split over several requests.
        max_tokens = min(sampling.max_tokens, max(_TOP_LOG_PROBS_PER_REQUEST // count, 1))
        arguments |= {"logprobs": count, "max_tokens": max_tokens}
    return arguments


def engine_notes(settings: EngineSettings, returns_masks: bool) -> list[str]:
    """Return notes for the user on how vLLM runs here."""
    notes = _device_notes(settings)
    if not returns_masks and settings.records_masks:
        reason = "this vLLM runner returns none" if may_return_masks(settings) else "validation does not truncate"
        notes.append(
            f"Sampling masks are read from vLLM's top log-probs, since {reason}. That is slower for a large top_k."
        )
    return notes


def _device_notes(settings: EngineSettings) -> list[str]:
    if settings.device == "cuda":
        is_invariant = settings.deterministic or os.environ.get("VLLM_BATCH_INVARIANT") == "1"
        return ["vLLM runs in its batch-invariant mode, which is slower."] if is_invariant else []
    notes = [
        "vLLM on CPU is not batch-invariant: log-probs vary in the last bits, so a run does not repeat exactly.",
        "vLLM on CPU always runs eagerly, prefills a prompt in one piece, caches no recurrent state and never sleeps.",
    ]
    if settings.model.lora_rank and not settings.model.merges_lora:
        notes.append("vLLM's LoRA kernels are slow on CPU; consider actor_rollout_ref.model.lora.merge=true.")
    return notes
