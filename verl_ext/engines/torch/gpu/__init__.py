"""The engine's Triton kernels. Triton comes only with torch's CUDA build, so import these modules where they are used.

Each kernel has fixed tiles and is never autotuned. One program computes a row's result, in an order that follows from
that row alone, and no two programs add to the same number.
"""

import torch


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda"
