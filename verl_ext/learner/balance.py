"""Assigning a mini-batch's episodes to the data-parallel ranks, so that they wait for each other as little as possible.

The ranks run their passes in lock step, so a round of passes lasts as long as its most expensive one. Episodes are
packed into a whole number of rounds, and micro-batches of similar cost share a round. Siblings in one micro-batch
compute their prompt only once.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, zip_longest

import numpy as np

from verl_ext.core.shape import ModelShape
from verl_ext.core.summaries import Summary

_BUNDLE_SHARES = 1, 1 / 4, 1 / 16, 0
"""The limits to try for a bundle of siblings, as shares of a micro-batch's mean cost.

A bundle goes into one micro-batch whole. Large ones repeat fewer prompts, and small ones balance better.
"""
_ROUND_OVERHEAD_TOKENS = 256  # each round gathers the weights again, which costs about as much as this many tokens


@dataclass
class MicroBatch:
    """Episodes that go through the model together, with their estimated cost."""

    episodes: list[Summary] = field(default_factory=list)
    tokens: int = 0
    flops: float = 0
    prompts: dict[int, tuple[int, float]] = field(default_factory=dict)
    """By draw, the tokens and FLOPs of the prompt, which a further sibling would not add again."""

    def tokens_with(self, other: "MicroBatch") -> int:
        """Return the tokens that the two would have together, counting shared prompts once."""
        return self.tokens + other.tokens - sum(self.prompts[draw][0] for draw in other.prompts if draw in self.prompts)

    def absorb(self, other: "MicroBatch") -> None:
        self.tokens = self.tokens_with(other)
        self.flops += other.flops - sum(self.prompts[draw][1] for draw in other.prompts if draw in self.prompts)
        self.episodes += other.episodes
        self.prompts |= other.prompts


@dataclass(frozen=True)
class Balancer:
    """Balances episodes over the ranks. It needs only their summaries, so each rank can work out the same result."""

    shape: ModelShape
    ranks: int
    budget: int
    """The most tokens of a micro-batch. A longer episode gets one to itself."""
    max_episodes: int | None = None
    shares_prompts: bool = True

    def assign(self, episodes: Sequence[Summary]) -> list[list[MicroBatch]]:
        """Return each rank's micro-batches, the most expensive first."""
        singles = [self._single(episode) for episode in episodes]
        # The largest bundles share the most prompts, so they estimate the least work.
        largest = list(self._bundles(singles, max_flops=math.inf))
        tokens = sum(min(bundle.tokens, self.budget) for bundle in largest)
        flops = sum(bundle.flops for bundle in largest)
        min_micro_batches = max(tokens / self.budget, len(singles) / (self.max_episodes or math.inf))
        min_rounds = math.ceil(min_micro_batches / self.ranks)
        candidates = (
            self._fill(list(self._bundles(singles, share * flops / (rounds * self.ranks))), rounds)
            for rounds in (min_rounds, min_rounds + 1)
            for share in _BUNDLE_SHARES
        )
        best = min(candidates, key=self._duration)
        return [best[rank :: self.ranks] for rank in range(self.ranks)]

    def _single(self, episode: Summary) -> MicroBatch:
        """Return a micro-batch of this episode alone."""
        shared = episode.prompt_length if self.shares_prompts else 0
        *segment_flops, prompt_flops = self.shape.flops(np.array([*episode.segment_lengths, shared])).tolist()
        prompts = {episode.draw: (shared, prompt_flops)}
        return MicroBatch([episode], sum(episode.segment_lengths), sum(segment_flops), prompts)

    def _bundles(self, singles: list[MicroBatch], max_flops: float) -> Iterator[MicroBatch]:
        """Join siblings into bundles that fit a micro-batch and cost at most `max_flops`."""
        for _, siblings in groupby(singles, lambda single: single.episodes[0].draw):
            bundle = MicroBatch()
            for single in siblings:
                if bundle.episodes and not (bundle.flops + single.flops <= max_flops and self._fits(bundle, single)):
                    yield bundle
                    bundle = MicroBatch()
                bundle.absorb(single)
            yield bundle

    def _fits(self, batch: MicroBatch, more: MicroBatch) -> bool:
        few_enough = len(batch.episodes) + len(more.episodes) <= (self.max_episodes or math.inf)
        return not batch.episodes or (few_enough and batch.tokens_with(more) <= self.budget)

    def _fill(self, bundles: list[MicroBatch], rounds: int) -> list[MicroBatch]:
        """Put each bundle, the most expensive first, into the cheapest micro-batch with room.

        If no micro-batch has room, add a round. Return the micro-batches, the most expensive first.
        """
        batches = [MicroBatch() for _ in range(rounds * self.ranks)]
        cheapest = [(0.0, index) for index in range(len(batches))]  # a heap of (FLOPs, index)
        for bundle in sorted(bundles, key=lambda bundle: -bundle.flops):
            full = []
            while cheapest and not self._fits(batches[cheapest[0][1]], bundle):
                full.append(heapq.heappop(cheapest))
            if not cheapest:
                cheapest = [(0.0, len(batches) + index) for index in range(self.ranks)]
                batches += [MicroBatch() for _ in range(self.ranks)]
            _, index = heapq.heappop(cheapest)
            batches[index].absorb(bundle)
            for entry in [*full, (batches[index].flops, index)]:
                heapq.heappush(cheapest, entry)
        return sorted((batch for batch in batches if batch.episodes), key=lambda batch: -batch.flops)

    def _duration(self, batches: list[MicroBatch]) -> float:
        """Estimate the time of all rounds, in FLOPs. `batches` are sorted, so each round's first is its slowest."""
        flops_per_token = 2 * self.shape.active_parameters
        overhead = flops_per_token * min(_ROUND_OVERHEAD_TOKENS, self.budget / 16)
        return sum(batch.flops + overhead for batch in batches[:: self.ranks])


def lock_step_flops(by_rank: Sequence[Sequence[float]]) -> float:
    """Return the FLOPs that the ranks could have computed in the time that their passes take, waiting included."""
    return len(by_rank) * sum(map(max, zip_longest(*by_rank, fillvalue=0.0)))
