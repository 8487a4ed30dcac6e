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
    """Which models are needed, which groups are kept, and what is learned from them.

    The driver has one to judge groups, and each learner rank has one for the rest. A rank calls it like this:

        algorithm.prepare(samples, batch, kl_coefficient, gather, stats)
        aggregation = algorithm.aggregation(mini_batch, gather)
        algorithm.policy_loss(micro_batch, log_probs, entropy, aggregation=aggregation, stats=stats).backward()
    """

    needs_reference: bool
    needs_critic: bool
    needs_squared_mass: bool
    """Whether the old policy's pass must also sum each position's squared probabilities."""
    old_log_probs: Literal["before_preparing", "for_the_loss", "never"]
    """When it needs the log-probs of the weights that the step begins with."""

    def judge(self, group: Group, final_rewards: list[float] | None = None) -> Verdict: ...

    def final_reward(self, sample: Sample, kl_coefficient: float) -> float:
        """The reward after KL, from a sample with the old policy's and the reference's log-probs."""

    def prepare(
        self, samples: list[Sample], batch: list[Summary], kl_coefficient: float, gather: Gather, stats: Stats
    ) -> None:
        """Add what the losses need. `samples` is this rank's part of the batch, and may hold a part of a group."""

    def has_gradient(self, sample: Sample) -> bool: ...

    def aggregation(self, mini_batch: list[Sample], gather: Gather) -> Aggregation:
        """Begin an update. What it needs of the whole mini-batch is worked out here."""

    def sequences(self, sample: Sample) -> list[TokenSequence]:
        """Those whose targets' log-probs `policy_loss` gets."""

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

    def value_loss(
        self, samples: list[Sample], values: Tensor, *, aggregation: Aggregation, stats: Stats
    ) -> Tensor: ...

    def conclude(self, metrics: dict[str, float], kl_coefficient: float, episodes: int) -> float:
        """Add its own figures to the step's metrics, and return the KL coefficient for the next step."""
