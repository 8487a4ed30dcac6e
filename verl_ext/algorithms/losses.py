"""Per-token losses, and the weights that sum them to one number.

Inputs are flat: the response tokens of several answers, one after another.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    log_probs: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    mask: Tensor
    """False for tokens that are left out of the loss."""
    lengths: list[int]
    """Tokens of each answer."""
    clip_low: float
    clip_high: float
    clip_dual: float

    @property
    def ratio(self) -> Tensor:
        return (self.log_probs - self.old_log_probs).clamp(-20, 20).exp()

    def clip(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(1 - self.clip_low, 1 + self.clip_high)


# A loss returns one value a token, alone or with per-token figures whose means are logged.
PolicyLoss = Callable[[LossInputs], Tensor | tuple[Tensor, dict[str, Tensor]]]


def _pessimistic(inputs: LossInputs, ratio: Tensor) -> tuple[Tensor, Tensor]:
    free, clipped = -inputs.advantages * ratio, -inputs.advantages * inputs.clip(ratio)
    return torch.maximum(free, clipped), clipped > free


def vanilla(inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO with DAPO's decoupled clip (Yu et al., 2025) and the dual clip (Ye et al., 2020)."""
    loss, clipped = _pessimistic(inputs, inputs.ratio)
    ceiling = -inputs.advantages * inputs.clip_dual
    capped = (inputs.advantages < 0) & (loss > ceiling)
    return torch.where(capped, ceiling, loss), {"pg_clipfrac": clipped, "pg_clipfrac_lower": capped}


def gspo(inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """One ratio an answer, the geometric mean of its tokens' (Zheng et al., 2025)."""
    log_ratios = ((inputs.log_probs - inputs.old_log_probs).detach() * inputs.mask).split(inputs.lengths)
    means = [
        (log_ratio.sum() / mask.sum().clamp(min=1)).expand_as(log_ratio)
        for log_ratio, mask in zip(log_ratios, inputs.mask.split(inputs.lengths), strict=True)
    ]
    ratio = (torch.cat(means) + inputs.log_probs - inputs.log_probs.detach()).clamp(max=10).exp()
    loss, clipped = _pessimistic(inputs, ratio)
    return loss, {"pg_clipfrac": clipped}


def cispo(inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """The clipped ratio only weighs the policy gradient, so no token loses its own (MiniMax, 2025)."""
    ratio = inputs.ratio.detach()
    return -inputs.clip(ratio) * inputs.advantages * inputs.log_probs, {"pg_clipfrac": inputs.clip(ratio) != ratio}


def reinforce(inputs: LossInputs) -> Tensor:
    return -inputs.advantages * inputs.log_probs


POLICY_LOSSES: dict[str, PolicyLoss] = {"vanilla": vanilla, "gspo": gspo, "cispo": cispo, "reinforce": reinforce}


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return the loss and where the clip decided it."""
    free = (values - returns) ** 2
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns) ** 2
    return torch.maximum(free, clipped) / 2, clipped > free


@dataclass(frozen=True)
class Aggregation:
    """Counts cover the whole mini-batch on all ranks, so that splitting it cannot change the gradient."""

    mode: str
    tokens: int
    sequences: int
    scale_factor: float

    def weight(self, sequence_tokens: int) -> float:
        """The weight of each token of an answer that has so many in the loss."""
        divisor = {
            "token-mean": self.tokens,
            "token-sum": 1,
            "seq-mean-token-sum": self.sequences,
            "seq-mean-token-mean": self.sequences * (sequence_tokens + 1e-8),
            "seq-mean-token-sum-norm": self.sequences * self.scale_factor,
        }[self.mode]
        return 1 / divisor if sequence_tokens else 0.0
