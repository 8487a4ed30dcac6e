"""The settings and machines with which vLLM cannot keep `trainer.deterministic=true`.

Each rule comes from vLLM's source or its page on batch invariance. `run/gpu_checks.py` has the rules for models.
"""

import os
from collections.abc import Iterator

from verl_ext.compat.verl.keys import ARR
from verl_ext.config.schema import Rollout
from verl_ext.core.errors import UserError
from verl_ext.system.machine import query_gpus
from verl_ext.system.versions import vllm_release

# Before it, the sampler's precision, top-p, the routers' matmuls and compiled reductions could depend on the batch.
_FIRST_INVARIANT_VLLM = 0, 36
_MIN_COMPUTE_CAPABILITY = 8.0
_MAX_SORTED_TOP_K = 256  # up to here vLLM sorts a row's best tokens in one program, and sums their mass in that order
_INVARIANT_ATTENTION = "FLASH_ATTN", "TRITON_ATTN"
# vLLM has hundreds of arguments, and many choose kernels. So only those that are known to be harmless are taken.
_HARMLESS_ARGUMENTS = {
    "cpu_offload_gb",
    "disable_custom_all_reduce",
    "distributed_timeout_seconds",
    "download_dir",
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "load_format",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "seed",
}


def cannot_hold(reason: str, fix: str) -> str:
    return f"trainer.deterministic=true cannot hold: {reason}. {fix}, or set trainer.deterministic=auto."


def vllm_setting_problems(rollout: Rollout) -> Iterator[str]:
    """Yield a message for each setting that makes vLLM's results on GPUs depend on the batch."""
    samplings = {"rollout": rollout.training_sampling(1), "rollout.val_kwargs": rollout.validation_sampling(1)}
    for section, sampling in samplings.items():
        if sampling.temperature and sampling.top_p < 1 and not 0 < sampling.top_k <= _MAX_SORTED_TOP_K:
            yield cannot_hold(
                f"for {ARR}.{section}.top_p={sampling.top_p}, vLLM sums probabilities in pieces that the batch decides",
                f"Set {ARR}.{section}.top_k={_MAX_SORTED_TOP_K} or less",
            )
    if rollout.quantization not in (None, "fp8"):
        reason = f"{ARR}.rollout.quantization={rollout.quantization} is not known to be batch-invariant"
        yield cannot_hold(reason, "Use fp8 or none")
    for name, value in rollout.engine_kwargs.vllm.items():
        is_harmless = name in _HARMLESS_ARGUMENTS or (name == "attention_backend" and value in _INVARIANT_ATTENTION)
        if value is not None and not is_harmless:
            reason = f"{ARR}.rollout.engine_kwargs.vllm.{name} is not known to keep vLLM batch-invariant"
            yield cannot_hold(reason, "Leave it out")


def vllm_machine_problems() -> Iterator[str]:
    """Yield a message for each thing on this machine that keeps vLLM from being batch-invariant."""
    if (release := vllm_release()) and release < _FIRST_INVARIANT_VLLM:
        yield cannot_hold(
            "in vLLM {}.{}, sampling and some kernels still depend on the batch".format(*release),
            "Install vLLM {}.{}".format(*_FIRST_INVARIANT_VLLM),
        )
    if os.environ.get("VLLM_BATCH_INVARIANT") == "0":
        yield cannot_hold("the environment has VLLM_BATCH_INVARIANT=0", "Unset it")
    if os.environ.get("VLLM_TUNED_CONFIG_FOLDER"):
        yield cannot_hold("the kernel configs in VLLM_TUNED_CONFIG_FOLDER are chosen by the batch's size", "Unset it")
    capabilities = [float(line) for line in query_gpus("compute_cap") if line[:1].isdigit()]
    if capabilities and max(capabilities) < _MIN_COMPUTE_CAPABILITY:
        reason = f"vLLM needs compute capability {_MIN_COMPUTE_CAPABILITY} for it, and the GPU has {max(capabilities)}"
        yield cannot_hold(reason, f"Set {ARR}.rollout.name=torch")


def require_invariant_vllm() -> None:
    """Raise if this machine's vLLM cannot be batch-invariant. A cluster's driver cannot check that for its nodes."""
    if problems := list(vllm_machine_problems()):
        raise UserError("\n".join(problems))
