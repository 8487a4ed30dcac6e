"""Images in the torch engine: their features, and their places in a forward pass."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from verl_ext.engines.torch.sequence import Sequence
from verl_ext.models.feature_cache import FeatureCache
from verl_ext.models.image_inputs import ImageReader, Placement
from verl_ext.models.tower import ImageFeatures


class Vision:
    """What a runner needs for prompts with images. It calls `prepare` before each pass."""

    def __init__(self, cache: FeatureCache) -> None:
        self.cache, self.reader = cache, ImageReader(cache.tower.config)
        self._features: dict[str, ImageFeatures] = {}

    def prepare(self, starting: Iterable[Sequence]) -> None:
        """Get the features for the sequences whose prompts this pass reads, and give each its placement."""
        starting = list(starting)
        images = {digest: image for one in starting for digest, image in one.request.prompt.images.items()}
        self._features = self.cache.features(images)
        placed: dict[tuple[Any, ...], Placement] = {}  # siblings share one
        for sequence in starting:
            prompt, length = sequence.request.prompt, len(sequence.slots)
            if (key := (prompt.items, length)) not in placed:
                placed[key] = self.reader.place(np.array(prompt.tokens), prompt.items, self._features, length)
            sequence.placement = placed[key]

    def decoder_inputs(self, decoder: Any, tokens: Tensor, placement: Placement) -> dict[str, Any]:
        return self.reader.decoder_inputs(decoder, tokens[None], placement, self._features)
