"""The keys under `algorithm`."""

from typing import Literal

from pydantic import (
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from verl_ext.config.schema.base import Fraction, KlEstimator, Section


class KlControl(Section):
    """The coefficient of KL in the reward, and its controller."""

    type: Literal["fixed", "adaptive"] = "fixed"
    """The controller of the coefficient."""
    kl_coef: NonNegativeFloat = 0.001
    """The (first) coefficient of KL in the reward."""
    target_kl: PositiveFloat = 0.1
    """What the adaptive controller aims at."""
    horizon: PositiveInt = 10000
    """Its time scale, in sequences."""


class FilterGroups(Section):
    """DAPO's dynamic sampling."""

    enable: bool = True
    """Drop groups whose metric does not vary, and sample more."""
    metric: str = "acc"
    """A reward extra such as `acc`, or `seq_reward`, or `seq_final_reward`."""
    function: str | None = None
    """Your own rule as `file.py:function`: it takes a group's metric values and returns whether to keep it."""
    max_num_gen_batches: int = 10
    """A step examines at most this times `data.gen_batch_size` prompts; 0 or less means no cap."""
    on_exhausted: Literal["stop", "skip", "train_partial"] = "stop"
    """What happens at the cap."""
    max_consecutive_skips: PositiveInt = 10
    """Stop after this many skips in a row."""


class RolloutCorrection(Section):
    """The correction for differences between the policy that sampled and the one that is trained."""

    rollout_is: Literal["auto", "token", "sequence"] | None = "auto"
    """Truncated importance weights. Auto: by token when `trainer.max_staleness` is above 0."""
    rollout_is_threshold: PositiveFloat | str = 2.0
    """The largest weight, or `lo_hi` to zero the weights outside that range."""
    rollout_is_batch_normalize: bool = False
    """Divide the weights by their mean."""
    rollout_rs: str | None = None
    """Rejection: a comma list of `{token,seq_sum,seq_mean}_{k1,k2,k3}` and `seq_max_{k2,k3}`."""
    rollout_rs_threshold: str | None = None
    """One threshold for all, or a comma list; k1 takes `hi` or `lo_hi`."""
    rollout_token_veto_threshold: PositiveFloat | None = None
    """Reject an answer in which any token's ratio is below this."""
    bypass_mode: bool = False
    """Take the engine's log-probs as the old policy's."""
    loss_type: Literal["ppo_clip", "reinforce"] = "ppo_clip"
    """The loss in bypass mode."""


class Algorithm(Section):
    """How rewards become advantages, and which groups are trained on."""

    adv_estimator: str = "grpo"
    """`grpo`, `gae`, another of [these](algorithm.md#the-update), or your own as `file.py:function`."""
    gdpo_reward_keys: list[str] | None = None
    """The reward's extras that `gdpo` normalises apart."""
    gdpo_reward_weights: list[float] | None = None
    """Their weights. Null: 1 each."""
    norm_adv_by_std_in_grpo: bool = True
    """Divide by the group's standard deviation."""
    gamma: Fraction = 1.0
    """Discount of `gae` and `reinforce_plus_plus`."""
    lam: Fraction = 1.0
    """GAE's lambda."""
    use_kl_in_reward: bool = False
    """Subtract KL to the reference from each token's reward."""
    kl_penalty: KlEstimator = "kl"
    """Its estimator; see `kl_loss_type`."""
    kl_ctrl: KlControl = KlControl()
    filter_groups: FilterGroups = FilterGroups()
    rollout_correction: RolloutCorrection = RolloutCorrection()

    @property
    def filters_after_kl(self) -> bool:
        """Whether the filter reads the reward after KL, so that the learners must score a group before it."""
        return self.filter_groups.enable and self.filter_groups.metric == "seq_final_reward" and self.use_kl_in_reward

    @property
    def gdpo_weights(self) -> dict[str, float]:
        """The weight of each of the reward's extras under `gdpo`. Empty under any other estimator."""
        keys = (self.gdpo_reward_keys or []) if self.adv_estimator == "gdpo" else []
        return dict(zip(keys, self.gdpo_reward_weights or [1.0] * len(keys), strict=False))
