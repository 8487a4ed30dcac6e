"""What the policy's update does for a mixture of experts: R2's record of the routing, and the auxiliary loss."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from verl_ext.algorithms.sample import Sample
from verl_ext.algorithms.stats import Gather, Stats
from verl_ext.config.schema import Actor
from verl_ext.core.columns import ROUTED_EXPERTS, Ragged
from verl_ext.core.shape import ExpertShape
from verl_ext.kernels.prefix_tree import TokenSequence
from verl_ext.kernels.transfers import to_device
from verl_ext.learner.network import Scores
from verl_ext.learner.sharded_model import ShardedModel

AuxLoss = Callable[[list[Sample], Scores], Tensor]


class RouterTraining:
    """Does nothing for a dense model, or unless the settings ask for it."""

    def __init__(self, policy: ShardedModel, settings: Actor, gather: Gather) -> None:
        self._policy, self._gather = policy, gather
        has_experts = policy.network.shape.experts is not None
        self.records = has_experts and settings.router_replay.mode == "R2"
        """Whether every sample needs a pass on the old weights, whose routing all later passes then replay."""
        self._coefficient = settings.router_aux_loss_coef if has_experts else 0

    def record(self, samples: list[Sample], scores: Scores) -> None:
        """Under R2, keep the routing of a micro-batch's first pass."""
        if self.records and scores.routing and not all(map(_has_routing, samples)):
            for sequence, experts in zip(_sequences(samples), scores.routing.experts(), strict=True):
                sequence.columns.setdefault(ROUTED_EXPERTS, Ragged(experts, np.diff(sequence.predictors, prepend=-1)))

    def aux_loss(self, mini_batch: list[Sample], stats: Stats) -> AuxLoss | None:
        """Return the function that gives a micro-batch's share of the auxiliary loss, or None if there is none.

        The loss is transformers': experts * sum(load * probability), where both are an expert's means over layers and
        tokens. Here those are the mini-batch's trained tokens, so that packing cannot change it. This is a collective.
        """
        if not (self._coefficient and (shape := self._policy.network.shape.experts)):
            return None
        counts = np.sum(self._gather(self._count_choices(mini_batch, shape)), axis=0)
        tokens = max(counts.sum() // (shape.layers * shape.per_token), 1)
        load = to_device((counts / (tokens * shape.layers)).astype(np.float32), self._policy.network.device)
        return partial(self._share_of_loss, shape.count * load, tokens, stats)

    def _share_of_loss(self, load: Tensor, tokens: int, stats: Stats, samples: list[Sample], scores: Scores) -> Tensor:
        assert scores.routing
        loss = load @ scores.routing.probabilities([mask / tokens for mask in _trained_positions(samples)])
        stats.add("sum/actor/router_aux_loss", loss)
        return self._coefficient * loss

    def _count_choices(self, samples: list[Sample], shape: ExpertShape) -> np.ndarray:
        """Return how often this rank's trained tokens go to each expert. Without replay, that takes a forward pass."""
        counts = np.zeros(shape.count, np.int64)

        def count(part: list[Sample], routing: list[np.ndarray | None]) -> None:
            for experts, mask in zip(routing, _trained_positions(part), strict=True):
                assert experts is not None
                counts[:] += np.bincount(experts[mask].ravel(), minlength=shape.count)

        def count_pass(part: list[Sample], scores: Scores) -> None:
            assert scores.routing
            count(part, [*scores.routing.experts()])
            self.record(part, scores)

        replayed = [sample for sample in samples if _has_routing(sample)]
        count(replayed, [sequence.routed_experts for sequence in _sequences(replayed)])
        self._policy.run([sample for sample in samples if not _has_routing(sample)], count_pass)
        return counts


def _sequences(samples: list[Sample]) -> list[TokenSequence]:
    return [sequence for sample in samples for sequence in sample.sequences]


def _has_routing(sample: Sample) -> bool:
    return sample.sequences[0].routed_experts is not None


def _trained_positions(samples: list[Sample]) -> list[np.ndarray]:
    """Return, for each sequence, a mask of the inputs that predict a token which the loss counts."""
    masks = []
    for sample in samples:
        counted = sample["mask"].split([len(sequence.targets) for sequence in sample.sequences])
        for sequence, of_targets in zip(sample.sequences, counted, strict=True):
            masks.append(np.zeros(len(sequence.inputs), bool))
            masks[-1][sequence.predictors] = of_targets.numpy()
    return masks
