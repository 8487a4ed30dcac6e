"""Runs a vision tower without gradients, once for each image, and keeps the features in a bounded cache."""

import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import torch

from verl_ext.core.images import Image, Images
from verl_ext.kernels import kernels_for
from verl_ext.kernels.threads import set_threads
from verl_ext.models.tower import ImageFeatures, VisionTower
from verl_ext.system.timeline import span


class FeatureCache:
    """Gives images' features, in host memory. The least recently used are dropped first.

    A hit gives the bits that computing it afresh would. On a CPU, rounding depends on the number of threads, so with
    `deterministic` each image gets one thread, and several images run side by side.
    """

    def __init__(self, tower: VisionTower, max_mib: int, deterministic: bool) -> None:
        self.tower, self._max_bytes, self._deterministic = tower, max_mib * 2**20, deterministic
        self._kept: OrderedDict[str, ImageFeatures] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()  # a learner runs two passes at once
        self.computed = 0
        """How often the tower has run."""
        if tower.model.dtype == torch.float32:
            kernels_for(tower.model.device.type).tune(tower, head=None, still_agrees=lambda: True)

    def features(self, images: Images) -> dict[str, ImageFeatures]:
        with self._lock:
            found = {digest: self._kept[digest] for digest in images if digest in self._kept}
            missing = [image for digest, image in images.items() if digest not in found]
            for image, features in zip(missing, self._compute_all(missing), strict=True):
                found[image.digest] = self._kept[image.digest] = features
                self._bytes += features.values.nbytes
            for digest in found:
                self._kept.move_to_end(digest)
            while self._bytes > self._max_bytes:
                self._bytes -= self._kept.popitem(last=False)[1].values.nbytes
            return found

    def clear(self) -> None:
        """Forget everything, because the tower's weights have changed."""
        with self._lock:
            self._kept.clear()
            self._bytes = 0

    def _compute_all(self, images: list[Image]) -> list[ImageFeatures]:
        if not images or not self._deterministic or self.tower.model.device.type != "cpu":
            return list(map(self._compute, images))
        threads = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(threads, "tower", initializer=set_threads, initargs=(1,)) as pool:
                return list(pool.map(self._compute, images))
        finally:
            torch.set_num_threads(threads)  # the pool lowered it, and new threads would inherit that

    def _compute(self, image: Image) -> ImageFeatures:
        with torch.no_grad(), span("vision tower"):
            values, offsets = self.tower(image)
        self.computed += 1
        return ImageFeatures(values.cpu(), offsets)
