"""Deciding whether a resumed run still gives the same bits as one that was never interrupted."""

from typing import Any

from verl_ext.checkpoint.manifest import Checkpoint
from verl_ext.config.settings import EngineSettings, LearnerSettings, RolloutSettings

THREADS = "threads"
"""The learners' thread counts. A resume keeps them, unless this name is in `trainer.allow_changes`."""
Conditions = dict[str, Any]


def run_conditions(learner: LearnerSettings, rollout: RolloutSettings, machines: list[dict[str, str]]) -> Conditions:
    """Return what may change on a resume but affects rounding: hardware, library versions and the split of the work."""
    # These libraries count only if the run uses them.
    used: dict[str, object] = {"peft": learner.model.lora_rank, "vllm": rollout.engine.name == "vllm"}
    used["pillow"] = learner.model.reads_images
    used |= dict.fromkeys(("math-verify", "sympy"), rollout.reward.uses_builtin)
    names = dict.fromkeys(name for machine in machines for name in machine if used.get(name, True))
    # Where the machines differ, all their values are listed, as in "2.8.0 / 2.9.0".
    of_machines = {name: " / ".join(sorted({machine.get(name, "none") for machine in machines})) for name in names}
    mesh = learner.mesh
    of_engine = _vllm_conditions(rollout.engine) if rollout.engine.name == "vllm" else {}
    return (
        of_machines
        | of_engine
        | {
            "learner ranks": mesh.ranks,
            "fsdp_size": mesh.shards,
            "ulysses_sequence_parallel_size": mesh.sequence_ranks,
            "actor.expert_parallel_size": mesh.expert_ranks,
            "layers that are not recomputed": learner.kept_layers,
            "ppo_max_token_len_per_gpu": learner.ppo_max_token_len_per_gpu,
            "ppo_micro_batch_size_per_gpu": learner.ppo_micro_batch_size_per_gpu,
            "use_remove_padding": learner.model.use_remove_padding,
            "enable_gradient_checkpointing": learner.model.enable_gradient_checkpointing,
        }
    )


def _vllm_conditions(engine: EngineSettings) -> Conditions:
    """Return the settings that may change on a resume, but choose vLLM's kernels or the order of its sums."""
    names = "tensor_model_parallel_size", "data_parallel_size", "expert_parallel_size", "enforce_eager"
    return {f"rollout.{name}": getattr(engine, name) for name in names} | {"lora.merge": engine.model.merges_lora}


def why_inexact(start: Checkpoint | None, now: Conditions) -> str | None:
    """Return why the run is no longer exact, or None. Conditions that only one side records are not compared."""
    if not start:
        return None
    if start.progress.inexact:
        return start.progress.inexact
    before = start.identity.conditions
    step = start.progress.step
    if not before:
        return f"an earlier release wrote the checkpoint of step {step}"
    changes = [f"{name} ({before[name]} -> {now[name]})" for name in now if before.get(name, now[name]) != now[name]]
    return f"the resume at step {step} changed {', '.join(changes)}" if changes else None
