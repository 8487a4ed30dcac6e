"""Per-token losses, and the weights that sum them to one number.

Inputs are flat: the response tokens of several answers, one after another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from verl_ext.algorithms.kl import clamp_log_ratio
from verl_ext.config.schema import Actor
from verl_ext.core.columns import Columns, Ragged, concatenate
from verl_ext.kernels.transfers import to_device


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """What a policy loss is given. Each tensor has one row for each sampled token of a micro-batch."""

    log_probs: Tensor
    """With truncated sampling, these and `old_log_probs` are normalised over each token's sampling mask."""
    full_log_probs: Tensor = None  # type: ignore[assignment]
    """The same tokens' log-probs over the whole vocabulary. Without sampling masks, they are `log_probs`."""
    old_log_probs: Tensor
    advantages: Tensor
    mask: Tensor
    """False for tokens that are left out of the loss."""
    lengths: list[int]
    """The number of tokens of each answer."""
    clip_low: float
    clip_high: float
    """The ratio is clipped to the range from `1 - clip_low` to `1 + clip_high`."""
    clip_dual: float
    """The largest ratio that counts where the advantage is negative."""
    entropy: Tensor | None = None
    ref_log_probs: Tensor | None = None
    """None if the run has no reference. `log_probs - ref_log_probs` is the log-ratio over the whole vocabulary."""
    teacher_log_probs: Tensor | None = None
    """None without distillation. As with the reference, its difference from `log_probs` ignores sampling masks."""
    chosen: Tensor | bool = False
    """The tokens that `clip_cov` or `kl_cov` treats specially."""
    options: Actor = Actor()  # noqa: RUF009
    """The `actor` section of the config, for the losses that have settings of their own."""
    columns: Sequence[Columns] = ()
    """For each answer, what the engine recorded. `column` reads it."""

    def __post_init__(self) -> None:
        if self.full_log_probs is None:
            object.__setattr__(self, "full_log_probs", self.log_probs)

    def column(self, name: str) -> Tensor:
        """Return a column that the engine recorded. A ragged one comes as a nested tensor with the jagged layout."""
        column, device = concatenate([answer[name] for answer in self.columns]), self.log_probs.device
        if isinstance(column, Ragged):
            values, offsets = (to_device(part, device) for part in (column.values, column.offsets))
            return torch.nested.nested_tensor_from_jagged(values, offsets)
        return to_device(column, device)

    @property
    def ratio(self) -> Tensor:
        """Each token's probability now, divided by that under the old policy."""
        return clamp_log_ratio(self.log_probs - self.old_log_probs).exp()

    def clip(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(1 - self.clip_low, 1 + self.clip_high)

    def answer_means(self, values: Tensor) -> Tensor:
        """Give each token the mean of `values` over the unmasked tokens of its answer."""
        pairs = zip((values * self.mask).split(self.lengths), self.mask.split(self.lengths), strict=True)
        return torch.cat([(answer.sum() / mask.sum().clamp(min=1)).expand_as(answer) for answer, mask in pairs])


# A loss returns one value for each token. It may also return per-token metrics, whose means are logged.
PolicyLoss = Callable[[LossInputs], Tensor | tuple[Tensor, dict[str, Tensor]]]


def _ppo_clip(inputs: LossInputs, ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Return PPO's loss, `max(-A * ratio, -A * clip(ratio))`, and the tokens where the clipped term is the larger."""
    unclipped, clipped = -inputs.advantages * ratio, -inputs.advantages * inputs.clip(ratio)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def vanilla(inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO with DAPO's decoupled clip (Yu et al., 2025) and the dual clip (Ye et al., 2020)."""
    loss, clipped = _ppo_clip(inputs, inputs.ratio)
    ceiling = -inputs.advantages * inputs.clip_dual
    capped = (inputs.advantages < 0) & (loss > ceiling)
    return torch.where(capped, ceiling, loss), {"pg_clipfrac": clipped, "pg_clipfrac_lower": capped}


def gspo(inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """GSPO: each answer has one ratio, the geometric mean of its tokens' ratios (Zheng et al., 2025)."""
    means = inputs.answer_means((inputs.log_probs - inputs.old_log_probs).detach())
    # The value is the answer's ratio, and the gradient flows through each token's own log-prob.
    ratio = (means + inputs.log_probs - inputs.log_probs.detach()).clamp(max=10).exp()
    loss, clipped = _ppo_clip(inputs, ratio)
    return loss, {"pg_clipfrac": clipped}


def cispo(inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """CISPO: the clipped ratio only weights the policy gradient, so a clipped token still has one (MiniMax, 2025)."""
    ratio = inputs.ratio.detach()
    return -inputs.clip(ratio) * inputs.advantages * inputs.log_probs, {"pg_clipfrac": inputs.clip(ratio) != ratio}


def reinforce(inputs: LossInputs) -> Tensor:
    return -inputs.advantages * inputs.log_probs


def geo_mean(inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """GMPO: each token's log-ratio is clipped, and an answer's ratio is their geometric mean (Zhao et al., 2025)."""
    log_ratio = inputs.log_probs - inputs.old_log_probs
    sign = inputs.advantages.sign()
    bounded = log_ratio.clamp(-inputs.clip_low, inputs.clip_high)
    # As in PPO, take the pessimistic one: the smaller for a positive advantage, and the larger for a negative one.
    ratio = inputs.answer_means(sign * torch.minimum(sign * log_ratio, sign * bounded)).exp()
    metrics = {
        "pg_clipfrac": (bounded != log_ratio) & (sign > 0),
        "pg_clipfrac_lower": (bounded != log_ratio) & (sign < 0),
    }
    return -inputs.answer_means(inputs.advantages) * ratio, metrics


def sapo(inputs: LossInputs) -> Tensor:
    """SAPO: a smooth gate replaces the clip (Gao et al., 2025). The factor 4 / tau gives it slope 1 at ratio 1."""
    tau = torch.where(inputs.advantages > 0, inputs.options.tau_pos, inputs.options.tau_neg)
    return -inputs.advantages * torch.sigmoid(tau * (inputs.ratio - 1)) * 4 / tau


def clip_cov(inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """Clip-Cov: the chosen tokens, which would lower the entropy most, are left out (Cui et al., 2025)."""
    loss, clipped = _ppo_clip(inputs, inputs.ratio)
    left_out = ~clipped & inputs.chosen
    return loss.masked_fill(left_out, 0), {"pg_clipfrac": left_out}


def kl_cov(inputs: LossInputs) -> Tensor:
    """KL-Cov: no token is clipped, and a penalty holds the chosen ones near the old policy (Cui et al., 2025)."""
    gap = (inputs.log_probs - inputs.old_log_probs).abs()
    # A gap that is only rounding is ignored, because its sign would decide the gradient's.
    penalty = inputs.options.policy_loss.ppo_kl_coef * gap * (gap > 1e-4)
    return -inputs.advantages * inputs.ratio + penalty * inputs.chosen


POLICY_LOSSES: dict[str, PolicyLoss] = {
    loss.__name__: loss for loss in (vanilla, gspo, cispo, reinforce, geo_mean, sapo, clip_cov, kl_cov)
} | {"gpg": reinforce}


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return the critic's clipped loss, and the tokens where the clipped term is the larger."""
    unclipped = (values - returns) ** 2
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns) ** 2
    return torch.maximum(unclipped, clipped) / 2, clipped > unclipped


@dataclass(frozen=True)
class Aggregation:
    """How per-token losses are weighted into one number.

    Its counts cover the whole mini-batch on all ranks, so the way in which that is split cannot change the gradient.
    """

    mode: str
    tokens: int
    sequences: int
    scale_factor: float

    def weight(self, sequence_tokens: int) -> float:
        """Return the weight of each token of an answer that has `sequence_tokens` unmasked tokens."""
        divisor = {
            "token-mean": self.tokens,
            "token-sum": 1,
            "seq-mean-token-sum": self.sequences,
            "seq-mean-token-mean": self.sequences * (sequence_tokens + 1e-8),
            "seq-mean-token-sum-norm": self.sequences * self.scale_factor,
        }[self.mode]
        return 1 / divisor if sequence_tokens else 0.0
