"""How well an update used its devices and the model's experts."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from verl_ext.algorithms.stats import Gather
from verl_ext.core.shape import ModelShape
from verl_ext.models.layers import expert_choices, experts_of

# Dense bfloat16 TFLOP/s, by the first entry that the device's name contains.
_PEAK_TFLOPS = {"B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "H800": 989}
_PEAK_TFLOPS |= {"H20": 148, "A100": 312, "A800": 312, "L40S": 362, "L40": 181, "L4": 121, "RTX 4090": 165}


def peak_flops(device: torch.device) -> float | None:
    """Return the device's peak FLOP/s, or None if we do not know it."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for model, peak in _PEAK_TFLOPS.items() if model in name), None)


@dataclass
class Work:
    """The estimated work of all ranks together. Recomputed activations do not count."""

    flops: float = 0
    lock_step_flops: float = 0
    """The FLOPs that the ranks could have computed in the same time, had none waited for another."""
    longest_pass: int = 0
    """The most tokens that one rank had in one pass."""

    def __add__(self, other: "Work") -> "Work":
        longest = max(self.longest_pass, other.longest_pass)
        return Work(self.flops + other.flops, self.lock_step_flops + other.lock_step_flops, longest)


class ExpertLoad:
    """Counts the tokens that each expert gets. A prefix that a micro-batch shares counts once."""

    def __init__(self, model: nn.Module, shape: ModelShape) -> None:
        self._experts = shape.experts.count if shape.experts else 0
        self._layers = list(experts_of(model).values())
        self._counts: dict[int, Tensor] = {}
        """By layer number, the tokens that each of the layer's experts got."""
        self._lock = threading.Lock()
        for number, layer in enumerate(self._layers):
            layer.register_forward_pre_hook(partial(self._count, number), with_kwargs=True)

    def reset(self) -> None:
        self._counts = {}

    def metrics(self, gather: Gather) -> dict[str, float]:
        if not self._layers:
            return {}
        by_rank = gather({number: counts.cpu() for number, counts in self._counts.items()})
        layers = [
            torch.stack([counts[number] for counts in by_rank]).sum(0).double() for number in sorted(self._counts)
        ]
        return {
            "actor/experts/max_load": max((load.max() / load.mean()).item() for load in layers),
            "actor/experts/unused_share": (torch.cat(layers) == 0).double().mean().item(),
        }

    def _count(self, number: int, layer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        chosen = expert_choices(arguments, named).flatten().long()
        counts = chosen.new_zeros(self._experts).scatter_add_(0, chosen, torch.ones_like(chosen))
        with self._lock:  # passes may run concurrently
            self._counts[number] = self._counts.get(number, 0) + counts
