"""Deciding whether a run reads images, and checking that all its models can."""

from dataclasses import replace

from verl_ext.checkpoint.manifest import Identity
from verl_ext.config.changes import READS_IMAGES
from verl_ext.config.plan import Plan
from verl_ext.core.errors import UserError
from verl_ext.data.processor import Processor
from verl_ext.data.vision_families import why_no_images


def may_get_images(plan: Plan, earlier: Identity | None) -> bool:
    """Return whether the run must be ready for images, whatever its rows hold. `earlier` is the run being resumed."""
    config = plan.config
    if config.model.reads_images is not None:
        return config.model.reads_images
    if earlier:
        return bool(earlier.settings.get(READS_IMAGES))
    has_other_source = config.rollout.has_agent or plan.replayed or config.data.transform.path
    if not has_other_source or why_no_images(plan.model):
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
