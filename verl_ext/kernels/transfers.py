"""Copying to a GPU without waiting for it."""

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return the values as a tensor on the device.

    A plain `.to` waits until the GPU has done all its queued work, and the GPU then idles until more is queued. A copy
    from pinned memory just joins the queue.
    """
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
