"""Deciding whether a run reads images, and checking that all its models can."""

from dataclasses import replace

from verl_ext.algorithms.distillation import teacher_number
from verl_ext.checkpoint.manifest import Identity
from verl_ext.config.changes import READS_IMAGES
from verl_ext.config.plan import Plan
from verl_ext.config.settings import ModelSettings
from verl_ext.core.errors import UserError
from verl_ext.core.task import Task
from verl_ext.data.processor import Processor
from verl_ext.data.vision_families import why_no_images
from verl_ext.engines.vllm.image_support import why_vllm_reads_no_images

_COMPARED_TASKS = 8


def may_get_images(plan: Plan, earlier: Identity | None) -> bool:
    """Return whether the run must be ready for images, whatever its rows hold. `earlier` is the run being resumed."""
    config = plan.config
    if config.model.reads_images and (reason := why_no_images(plan.model)):
        raise UserError(f"{READS_IMAGES} is true, but {reason}. Unset it.")
    if config.model.reads_images is not None:
        return config.model.reads_images
    if earlier:
        return bool(earlier.settings.get(READS_IMAGES))
    has_other_source = config.rollout.has_agent or plan.replayed or config.data.transform.path
    if not has_other_source or why_no_images(plan.model) or why_vllm_reads_no_images(plan.engine):
        return False
    try:
        Processor(plan.model)
    except UserError:  # a folder without a processor trains on text. If an image does come, the message says why.
        return False
    return True


def with_images(plan: Plan) -> Plan:
    """Return the plan for data that has images."""
    if plan.config.model.reads_images is False:
        raise UserError(f"The data has images, but {READS_IMAGES} is false. Unset it, or leave the images out.")
    return replace(plan, reads_images=True)


def check_other_readers(plan: Plan, tasks: list[Task]) -> None:
    """Refuse a reference, critic or teacher that would get one of these tasks' images, but cannot take its tokens."""
    learner, tasks = plan.learner, [task for task in tasks if task.images]
    others = [
        ("reference", learner.reference_model, tasks),
        ("critic", plan.uses_critic and learner.critic_model, tasks),
    ]
    if distillation := plan.algorithm.distillation:
        key = plan.rollout.teacher_key
        numbers = [teacher_number(distillation, task.column(key) if key else "") for task in tasks]
        for number, teacher in enumerate(learner.teachers):
            others.append(("teacher", teacher, [task for task, n in zip(tasks, numbers, strict=True) if n == number]))
    for role, model, its_tasks in others:
        if model and its_tasks and model.path != plan.model.path:
            _require_same_tokens(role, model, plan.model, its_tasks)


def _require_same_tokens(role: str, model: ModelSettings, policy: ModelSettings, tasks: list[Task]) -> None:
    if reason := why_no_images(model):
        raise UserError(f"The {role} would get the images of row {tasks[0].row_index}, but {reason}. Name another.")
    its_own, policys = Processor(model), Processor(policy)
    for task in tasks[:_COMPARED_TASKS]:
        if any(its_own.expansion(image.size) != policys.expansion(image.size) for image in task.images.values()):
            raise UserError(
                f"The {role} {model.path} gives the image of row {task.row_index} other tokens than the policy does, "
                f"but would read the policy's. Name a {role} with the same processor."
            )
