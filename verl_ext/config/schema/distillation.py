"""The keys under `distillation`."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from verl_ext.config.schema.base import Section


class Teacher(Section):
    """One entry of `distillation.teacher_models`."""

    model_path: str | None = None
    key: str | None = None
    # verl runs an inference server for each teacher. Its keys for that are accepted, and have no effect.
    num_replicas: NonNegativeInt = 0
    inference: dict[str, Any] = {}


class DistillationLoss(Section):
    """`distillation.distillation_loss`: how the policy is pulled towards its teacher."""

    loss_mode: Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "forward_kl_topk"] = "k3"
    """An estimator of KL to the teacher at the sampled token, or `forward_kl_topk` over the teacher's likeliest."""
    topk: PositiveInt | None = 32
    """How many of those."""
    use_policy_gradient: bool = False
    """Take the negative loss as each token's advantage, instead of differentiating it."""
    use_task_rewards: bool = True
    """Add it to the loss from the rewards. False: it stands alone."""
    distillation_loss_coef: NonNegativeFloat = 1.0
    """Its weight in that sum."""
    loss_max_clamp: PositiveFloat | None = None
    """The largest size of a token's loss."""
    log_prob_min_clamp: float | None = None
    """The floor of both models' log-probs in `forward_kl_topk`."""
    policy_loss_mode: Literal["vanilla"] = "vanilla"
    """The loss under `use_policy_gradient`."""
    clip_ratio_low: PositiveFloat = 0.2
    """Its lower clip."""
    clip_ratio_high: PositiveFloat = 0.2
    """Its upper clip."""


class Distillation(Section):
    """`distillation`: on-policy distillation from frozen teachers."""

    enabled: bool = False
    """Train towards frozen teachers on the tokens that the policy samples."""
    teacher_models: dict[str, Teacher] = {}
    """By name, each with a `model_path` and, if there are several, the `key` of its rows."""
    teacher_key: str = "data_source"
    """The column that holds that key."""
    distillation_loss: DistillationLoss = DistillationLoss()

    @property
    def teachers(self) -> list[Teacher]:
        """The teachers in use. As in verl, the default entry `teacher_model` counts only if there is no other."""
        if not self.enabled:
            return []
        named = [teacher for name, teacher in sorted(self.teacher_models.items()) if name != "teacher_model"]
        return named or list(self.teacher_models.values())

    @property
    def teacher_keys(self) -> list[str]:
        return [teacher.key or "" for teacher in self.teachers]

    @property
    def top_k(self) -> int:
        """How many of the teacher's likeliest tokens the loss runs over; 0 if it reads only the sampled token."""
        loss = self.distillation_loss
        return (loss.topk or 0) if loss.loss_mode == "forward_kl_topk" else 0

    @property
    def is_only_loss(self) -> bool:
        """Whether the teachers' loss is the only one, so that rewards are not trained on."""
        return self.enabled and not self.distillation_loss.use_task_rewards
