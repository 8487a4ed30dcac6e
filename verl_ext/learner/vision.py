"""Where a network gets the features of a micro-batch's images, and where they go in its layout."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from verl_ext.kernels.prefix_tree import TokenSequence
from verl_ext.models.feature_cache import FeatureCache
from verl_ext.models.image_inputs import ImageReader, Placement
from verl_ext.models.tower import ImageFeatures, VisionTower


class Vision:
    """A network's means of reading images.

    A frozen tower has a `cache`, is whole on every rank, and takes part in no collective. Without one, the tower is a
    part of the network, and runs in every pass.
    """

    def __init__(self, tower: VisionTower, cache: FeatureCache | None, is_engines_tower: bool) -> None:
        """With `is_engines_tower`, features that came with an image are this tower's, and are used as they are."""
        self.tower, self.cache, self._is_engines_tower = tower, cache, is_engines_tower
        self.reader = ImageReader(tower.config)

    def read(self, sequences: Sequence[TokenSequence]) -> "BatchImages":
        stored = {item.digest: sequence.images[item.digest] for sequence in sequences for item in sequence.items}
        sent = {
            digest: ImageFeatures.from_bytes(entry.features)
            for digest, entry in stored.items()
            if entry.features and self._is_engines_tower
        }
        images = {digest: entry.image for digest, entry in stored.items() if digest not in sent}
        computed = self.cache.features(images) if self.cache else {n: self.tower(one) for n, one in images.items()}
        features = sent | computed
        placements = [self.reader.place(one.inputs, one.items, features, len(one.inputs)) for one in sequences]
        return BatchImages(self.reader, features, placements)

    def zero(self) -> Tensor | float:
        """Return a zero that depends on all of the tower's parameters.

        FSDP reduces the gradients that exist, so they must exist on a rank without images too.
        """
        return sum(parameter.flatten()[0] for parameter in self.tower.parameters()) * 0


class BatchImages(NamedTuple):
    """The images of one micro-batch."""

    reader: ImageReader
    features: dict[str, ImageFeatures]
    placements: list[Placement]
    """One for each sequence."""

    def laid_out(self, paths: Sequence[np.ndarray], size: int) -> Placement:
        """Return the placement of a layout's `size` positions, among which each sequence has one of the `paths`."""
        whole = self.reader.place(np.empty(0), (), {}, size)
        whole.positions.fill(0)  # that of padding
        for path, placement in zip(paths, self.placements, strict=True):
            for into, values in zip(whole, placement._replace(last_seen=path[placement.last_seen]), strict=True):
                into[..., path] = values
        return whole
