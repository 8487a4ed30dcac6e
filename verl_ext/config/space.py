"""Whether the disk can hold the checkpoints that a run will write."""

import shutil
from typing import Any

from verl_ext.config.resolved import Resolved


def space_warning(plan: Resolved, model: Any, steps_left: int | None) -> str | None:
    """Warn if the checkpoints still to be written exceed the free space. Only the shapes of `model` are read."""
    config, trainer = plan.config, plan.config.trainer
    if trainer.val_only or steps_left == 0:
        return None
    whole = trained = 4 * model.num_parameters()  # bytes in float32
    if rank := config.model.lora_rank:
        trained = 4 * rank * sum(sum(p.shape) for name, p in model.named_parameters() if _takes_adapter(name, p))
    versions = trainer.max_staleness if trainer.schedule == "fixed_lag" else 0
    exported = "hf_model" in config.actor.checkpoint.save_contents
    # Weights and AdamW's two moments, the versions that overlap still needs, and the export; the critic; the reference.
    each = trained * (3 + versions + exported) + whole * (3 * plan.uses_critic + bool(config.ref.update_freq))
    # The last step, the best one, and the two that the timer keeps.
    count = 1 + bool(trainer.keep_best_metric) + (2 if trainer.save_interval_s else 0)
    count += (steps_left or trainer.save_freq) // trainer.save_freq if trainer.save_freq > 0 else 0
    if keep := trainer.max_actor_ckpt_to_keep:  # one more, since the oldest goes only once the newest is whole
        on_disk = len(list(plan.run_dir.glob("global_step_*")))
        count = min(count, max(keep + bool(trainer.keep_best_metric) - on_disk, 0) + 1)
    count = min(count, steps_left or count)
    needed = count * each + trained
    free = shutil.disk_usage(next(path for path in (plan.run_dir, *plan.run_dir.parents) if path.exists())).free
    if needed <= free:
        return None
    return (
        f"The disk of {plan.run_dir} has {_size(free)} free, but the run may write {_size(needed)}: {count} "
        f"checkpoint(s) of {_size(each)} and the final model. Free some space, choose another "
        "trainer.default_local_dir, or set trainer.max_actor_ckpt_to_keep."
    )


def _takes_adapter(name: str, parameter: Any) -> bool:
    return parameter.dim() == 2 and "embed" not in name and "lm_head" not in name


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
