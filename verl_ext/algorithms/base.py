"""What the loop and the learner ask of a training algorithm."""

from typing import Literal, Protocol

from torch import Tensor

from verl_ext.algorithms.group_filter import Verdict
from verl_ext.algorithms.losses import Aggregation
from verl_ext.algorithms.sample import Sample
from verl_ext.algorithms.stats import Gather, Stats
from verl_ext.core.summaries import Group, Summary
from verl_ext.kernels.prefix_tree import TokenSequence


class Algorithm(Protocol):
    """Decides which models are needed, which groups are kept, and what is learned from them.

    The driver has one to judge groups, and each learner rank has one for the rest. A rank calls it like this:

        algorithm.prepare(samples, batch, kl_coefficient, gather, stats)
        aggregation = algorithm.aggregation(mini_batch, gather)
        algorithm.policy_loss(micro_batch, log_probs, entropy, aggregation=aggregation, stats=stats).backward()
    """

    needs_reference: bool
    needs_critic: bool
    needs_squared_mass: bool
    """True if the old policy's pass must also sum the squared probabilities at each position."""
    old_log_probs: Literal["before_preparing", "for_the_loss", "never"]
    """The earliest point at which the algorithm needs the log-probs of the weights that the step begins with.

    That is before `prepare`, not until `policy_loss`, or never, if the engine's log-probs stand in for them.
    """

    def judge(self, group: Group, final_rewards: list[float] | None = None) -> Verdict:
        """Decide whether a group is trained on. `final_rewards` are given if the filter reads rewards after KL."""

    def final_reward(self, sample: Sample, kl_coefficient: float) -> float:
        """Return the reward after the KL penalty.

        The sample must have the old policy's and the reference's log-probs.
        """

    def prepare(
        self, samples: list[Sample], batch: list[Summary], kl_coefficient: float, gather: Gather, stats: Stats
    ) -> None:
        """Add masks, rewards and advantages to the samples.

        The samples are this rank's part of `batch`, so their siblings may be on other ranks.
        """

    def has_gradient(self, sample: Sample) -> bool:
        """Return False if this sample's loss is certain to have no gradient, so that its pass can be skipped."""

    def aggregation(self, mini_batch: list[Sample], gather: Gather) -> Aggregation:
        """Begin an optimizer update: count what the loss must know of the whole mini-batch, over all ranks."""

    def sequences(self, sample: Sample) -> list[TokenSequence]:
        """Return the sequences to run for a sample. `policy_loss` gets the log-probs of their targets."""

    def policy_loss(
        self,
        samples: list[Sample],
        log_probs: Tensor,
        entropy: Tensor,
        full_log_probs: Tensor | None = None,
        *,
        aggregation: Aggregation,
        stats: Stats,
    ) -> Tensor:
        """Return one micro-batch's loss, weighted so that those of all ranks add up to the mini-batch's.

        If `log_probs` are normalised over sampling masks, `full_log_probs` are those over the whole vocabulary.
        """

    def value_loss(self, samples: list[Sample], values: Tensor, *, aggregation: Aggregation, stats: Stats) -> Tensor:
        """Return the critic's loss on one micro-batch, weighted as `policy_loss` is."""

    def conclude(self, metrics: dict[str, float], kl_coefficient: float, episodes: int) -> float:
        """Add the algorithm's metrics to the step's, and return the KL coefficient for the next step."""
