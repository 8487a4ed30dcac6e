"""Checking that a run's models can read images."""

from verl_ext.config.settings import EngineSettings, ModelSettings
from verl_ext.core.errors import UserError
from verl_ext.core.task import Task
from verl_ext.data.processor import Processor
from verl_ext.data.vision_families import why_no_images
from verl_ext.engines.vllm.image_support import why_vllm_reads_no_images

_COMPARED_TASKS = 8


def can_read_images(model: ModelSettings, engine: EngineSettings) -> bool:
    """Return whether the model has a tower and a processor that the engine can use."""
    if why_no_images(model) or why_vllm_reads_no_images(engine):
        return False
    try:
        Processor(model)
    except UserError:  # a folder without a processor trains on text. If an image does come, the message says why.
        return False
    return True


def require_same_tokens(role: str, model: ModelSettings, policy: ModelSettings, tasks: list[Task]) -> None:
    """Refuse a reference, critic or teacher that would get one of these tasks' images, but cannot take its tokens."""
    if not tasks or model.path == policy.path:
        return
    if reason := why_no_images(model):
        raise UserError(f"The {role} would get the images of row {tasks[0].row_index}, but {reason}. Name another.")
    its_own, policys = Processor(model), Processor(policy)
    for task in tasks[:_COMPARED_TASKS]:
        if any(its_own.expansion(image.size) != policys.expansion(image.size) for image in task.images.values()):
            raise UserError(
                f"The {role} {model.path} gives the image of row {task.row_index} other tokens than the policy does, "
                f"but would read the policy's. Name a {role} with the same processor."
            )
