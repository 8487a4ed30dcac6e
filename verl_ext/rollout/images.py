"""A group's images on a rollout worker: checking them before the engine gets them, and storing them afterwards."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from verl_ext.core.columns import Columns
from verl_ext.core.episode import Episode
from verl_ext.core.errors import UserError
from verl_ext.core.images import BadImage
from verl_ext.core.stored_images import StoredImage, as_columns
from verl_ext.core.summaries import Group
from verl_ext.core.task import Task
from verl_ext.engines.base import Engine, SharesFeatures


async def require_readable(task: Task, reads_images: bool) -> None:
    """Decode a task's images once. Inside the engine, a damaged one would fail other draws too."""
    if task.images and not reads_images:
        raise UserError(f"{task.where} has an image. Set actor_rollout_ref.model.reads_images=true.")
    for number, image in enumerate(task.images.values(), 1):
        try:
            await asyncio.to_thread(image.open)
        except BadImage as error:
            raise UserError(f"Image {number} of {task.where} cannot be used: {error}") from None


async def image_columns(episodes: Iterable[Episode], engine: Engine, is_frozen: bool) -> Columns:
    """Return what the store must hold of these episodes' images. It is empty if they have none."""
    if not (images := {digest: image for episode in episodes for digest, image in episode.images.items()}):
        return {}
    features = await engine.image_features(images) if is_frozen and isinstance(engine, SharesFeatures) else {}
    return as_columns([StoredImage(image, features.get(digest, b"")) for digest, image in images.items()])


def with_images_key(group: Group, key: str) -> Group:
    """Tell the learners where the group's images are."""
    episodes = (replace(episode, images_key=key) if episode.segment_items else episode for episode in group.episodes)
    return replace(group, episodes=tuple(episodes))
