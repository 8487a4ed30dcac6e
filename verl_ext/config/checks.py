"""Checking a config, first alone and then against the hardware, and saying how reproducible its run is."""

import importlib.util
import math
import os
import shutil
from collections.abc import Iterator

from verl_ext.compat.verl.keys import ARR
from verl_ext.config.correction import correction_settings
from verl_ext.config.determinism import cannot_hold, vllm_machine_problems, vllm_setting_problems
from verl_ext.config.experts import expert_problems
from verl_ext.config.notes import config_notes, no_effect_notes
from verl_ext.config.resolved import Resolved
from verl_ext.config.rules import config_problems
from verl_ext.config.schema import Config
from verl_ext.core.errors import UserError

_GPU_KERNELS = "a batch-invariant engine and the deterministic settings of CUDA and NCCL"


def check_config(config: Config) -> list[str]:
    """Run the checks that need no hardware. Raise one `UserError` with all the problems, or return notes."""
    _refuse(config_problems(config))
    correction_settings(config.algorithm.rollout_correction)  # raises on a malformed threshold
    return list(config_notes(config))


def check_plan(plan: Resolved) -> list[str]:
    """Run the checks that depend on the kind and number of devices. `missing_resources` checks that they exist."""
    _refuse([*_placement(plan), *_determinism(plan), *_vllm_limits(plan), *expert_problems(plan)])
    notes: list[str] = []
    if plan.device == "cpu":
        offload = f"{ARR}.{{actor,ref}}.fsdp_config.*_offload"
        notes += no_effect_notes(
            plan.given, "on CPU", offload, f"{ARR}.rollout.{{n_gpus_per_node,gpu_memory_utilization}}"
        )
    if plan.sequence_ranks < (asked := plan.config.actor.ulysses_sequence_parallel_size):
        cause = (
            f"{plan.config.trainer.num_learners} learner(s)"
            if plan.config.model.use_remove_padding
            else "use_remove_padding=false"
        )
        notes.append(f"ulysses_sequence_parallel_size={asked} runs as {plan.sequence_ranks}, the most with {cause}.")
    if plan.config.model.merges_lora and not plan.given.model.merges_lora:
        notes.append("vLLM gets the adapters merged into the weights: its data-parallel ranks cannot swap adapters.")
    if plan.config.rollout.name == "torch":
        notes += no_effect_notes(plan.given, "with the torch engine, which always merges", f"{ARR}.model.lora.merge")
        notes += no_effect_notes(
            plan.given, "with the torch engine", f"{ARR}.rollout.{{enforce_eager,engine_kwargs.vllm}}"
        )
    return notes


def missing_resources(plan: Resolved, gpus_here: int) -> str | None:
    """Say what this machine lacks to hold the whole run, or return None if it has everything."""
    rollout = plan.config.rollout
    needed = plan.gpus_by_node
    nodes = len(needed)
    if plan.device == "cuda":  # a pool of one node needs no machine of its own: it can use this one's other GPUs
        nodes -= [rollout.nnodes, plan.reward_nodes].count(1)
    if nodes > 1 or sum(needed) > gpus_here:
        return (
            f"The run needs {nodes} node(s) and {sum(needed)} GPU(s); available: this machine, with {gpus_here} "
            "GPU(s). Lower trainer.nnodes and trainer.n_gpus_per_node, set trainer.device=cpu, or give a cluster in "
            "RAY_ADDRESS."
        )
    if rollout.name == "vllm" and not importlib.util.find_spec("vllm"):
        return "vLLM is not installed. Install the `vllm` extra, or set actor_rollout_ref.rollout.name=torch."
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]  # as Triton looks for one
    if rollout.name == "vllm" and plan.device == "cuda" and not any(map(shutil.which, compilers)):
        return "vLLM's Triton kernels need a C compiler. Install gcc and Python's headers, or name a compiler in CC."
    return None


def nondeterminism_reason(plan: Resolved) -> str | None:
    """Why a run of this kind cannot be repeated bit for bit, if it cannot."""
    rollout = plan.config.rollout
    if plan.config.trainer.schedule == "free":
        return "under the free schedule, timing decides which weights write each token"
    if plan.device == "cpu" and rollout.name == "vllm":
        return "the last bits of vLLM's results on CPU depend on how requests are batched"
    kernels = _GPU_KERNELS if plan.device == "cuda" else "batch-invariant kernels"
    return None if plan.deterministic else f"it lacks {kernels}, which trainer.deterministic=true turns on"


def guarantee(plan: Resolved, inexact: str | None = None) -> str:
    """One sentence on how far this run can be reproduced. `inexact` is a reason that the plan itself does not show."""
    trainer = plan.config.trainer
    if reason := nondeterminism_reason(plan) or inexact:
        has_free_schedule = trainer.schedule == "free"
        return f"Not reproducible: {reason}." if has_free_schedule else f"Seeded, but not bit for bit: {reason}."
    if plan.device == "cuda":
        return f"Meant to be bit for bit, through {_GPU_KERNELS}, but this has never been run on a GPU."
    probe = " The engine's probe at start-up must confirm that." if trainer.dry_run else ""
    return f"Bit for bit on the same machine and learner count, whatever the timing, rollout workers or resumes.{probe}"


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(problems))


def _placement(plan: Resolved) -> Iterator[str]:
    trainer, rollout = plan.config.trainer, plan.config.rollout
    replica_gpus = plan.gpus_per_replica
    fsdp_size = plan.config.actor.fsdp_config.fsdp_size
    parallelism = f"{ARR}.rollout.tensor_model_parallel_size={rollout.tensor_model_parallel_size}"
    parallelism += f" x data_parallel_size={rollout.data_parallel_size}" if rollout.data_parallel_size > 1 else ""
    if rollout.expert_parallel_size not in (1, replica_gpus):
        yield f"{ARR}.rollout.expert_parallel_size={rollout.expert_parallel_size} must be 1, or equal to {parallelism}."
    if rollout.quantization and rollout.name == "torch":
        yield f"{ARR}.rollout.quantization={rollout.quantization} needs vLLM. Unset it, or set {ARR}.rollout.name=vllm."
    if 0 < fsdp_size < trainer.num_learners and trainer.num_learners % fsdp_size:
        sizes = [size for size in range(1, trainer.num_learners + 1) if trainer.num_learners % size == 0]
        yield (
            f"{ARR}.actor.fsdp_config.fsdp_size={fsdp_size} does not divide {trainer.num_learners} learners; "
            f"{sizes} do."
        )
    if replica_gpus > 1 and (plan.device == "cpu" or rollout.name == "torch"):
        yield f"{parallelism} needs vLLM on GPUs. Set it to 1."
    elif plan.device == "cuda":
        if trainer.num_learners > (gpus := trainer.nnodes * plan.gpus_per_node):
            yield f"trainer.num_learners={trainer.num_learners} is more than the {gpus} GPUs of the learners' nodes."
        if rollout.nnodes:
            nodes = rollout.nnodes
            node_gpus = rollout.n_gpus_per_node or plan.gpus_per_node
            rollout_gpus = nodes * node_gpus
        else:  # the engines use the learners' GPUs
            nodes = trainer.nnodes
            node_gpus = math.ceil(trainer.num_learners / nodes)
            rollout_gpus = trainer.num_learners
        if rollout.num_workers * replica_gpus > rollout_gpus:
            yield f"{rollout.num_workers} rollout workers with {parallelism} need more than their {rollout_gpus} GPUs."
        elif rollout.num_workers > nodes * (node_gpus // replica_gpus):
            yield (
                f"{parallelism} would spread a replica over nodes, which have {node_gpus} GPUs each. "
                f"Use a divisor of {node_gpus}."
            )
    if plan.shares_gpus and trainer.lag and not trainer.has_free_schedule:
        key = "partial_lag" if trainer.has_partial_schedule else "max_staleness"
        yield (
            f"trainer.{key}={trainer.lag} overlaps generation with training, which cannot happen "
            f"on shared GPUs: give rollout a pool with {ARR}.rollout.nnodes."
        )


def _determinism(plan: Resolved) -> Iterator[str]:
    rollout = plan.config.rollout
    if not plan.deterministic or rollout.name != "vllm":
        return
    if plan.device == "cpu":
        yield cannot_hold("vLLM is not batch-invariant on CPU", f"Set {ARR}.rollout.name=torch")
        return
    yield from vllm_setting_problems(rollout)
    if not plan.joins_cluster:
        yield from vllm_machine_problems()


def _vllm_limits(plan: Resolved) -> Iterator[str]:
    rollout = plan.config.rollout
    temperatures = {"temperature": rollout.temperature, "val_kwargs.temperature": rollout.val_kwargs.temperature}
    for key, value in temperatures.items():
        if rollout.name == "vllm" and value and not 0.01 <= value <= 2:
            yield f"{ARR}.rollout.{key}={value}: vLLM samples only at temperatures from 0.01 to 2."
    if rollout.name == "vllm" and plan.device == "cpu" and rollout.engine_kwargs.vllm.get("speculative_config"):
        yield (
            f"{ARR}.rollout.engine_kwargs.vllm.speculative_config: on CPU, vLLM then gives wrong log-probs. Leave it "
            f"out, or set {ARR}.rollout.name=torch, which drafts by itself."
        )
