"""Dealing a mini-batch to the data-parallel ranks, so that they wait for each other little.

Ranks pass through the model in lock step, so a round of passes lasts as long as its dearest. Episodes are packed into
a whole number of rounds, and packs of like cost share a round. Siblings in one pack pay once for their prompt.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, zip_longest

import numpy as np

from verl_ext.core.shape import ModelShape
from verl_ext.core.summaries import Summary

_GRAINS = 1, 1 / 4, 1 / 16, 0
"""Siblings are first tied into bundles of up to this share of a pack's mean cost. The best result is taken."""
_TOKENS_A_ROUND_COSTS = 256  # for gathering the weights once more


@dataclass
class Pack:
    """Episodes that go through the model together."""

    episodes: list[Summary] = field(default_factory=list)
    tokens: int = 0
    flops: float = 0
    prompts: dict[int, tuple[int, float]] = field(default_factory=dict)
    """By draw, the tokens and the flops that another sibling would share."""

    def tokens_with(self, other: "Pack") -> int:
        return self.tokens + other.tokens - sum(self.prompts[draw][0] for draw in other.prompts if draw in self.prompts)

    def take(self, other: "Pack") -> None:
        self.tokens = self.tokens_with(other)
        self.flops += other.flops - sum(self.prompts[draw][1] for draw in other.prompts if draw in self.prompts)
        self.episodes += other.episodes
        self.prompts |= other.prompts


@dataclass(frozen=True)
class Dealer:
    """`Dealer(shape, ranks=8, budget=16384).deal(episodes)[rank]` are a rank's packs, the dearest first."""

    shape: ModelShape
    ranks: int
    budget: int
    """Tokens of a pack. A longer episode goes alone."""
    most_episodes: int | None = None
    shares_prompts: bool = True

    def deal(self, episodes: Sequence[Summary]) -> list[list[Pack]]:
        singles = [self._single(episode) for episode in episodes]
        whole = list(self._bundles(singles, math.inf))
        tokens, flops = sum(min(own.tokens, self.budget) for own in whole), sum(own.flops for own in whole)
        packs = max(tokens / self.budget, len(singles) / (self.most_episodes or math.inf))
        fewest = math.ceil(packs / self.ranks)
        candidates = (
            self._fill(list(self._bundles(singles, grain * flops / (rounds * self.ranks))), rounds)
            for rounds in (fewest, fewest + 1)
            for grain in _GRAINS
        )
        best = min(candidates, key=self._duration)
        return [best[rank :: self.ranks] for rank in range(self.ranks)]

    def _single(self, episode: Summary) -> Pack:
        shared = episode.prompt_length if self.shares_prompts else 0
        *own, prompt = self.shape.flops(np.array([*episode.segment_lengths, shared])).tolist()
        return Pack([episode], sum(episode.segment_lengths), sum(own), {episode.draw: (shared, prompt)})

    def _bundles(self, singles: list[Pack], most_flops: float) -> Iterator[Pack]:
        for _, siblings in groupby(singles, lambda single: single.episodes[0].draw):
            bundle = Pack()
            for single in siblings:
                if bundle.episodes and not (bundle.flops + single.flops <= most_flops and self._fits(bundle, single)):
                    yield bundle
                    bundle = Pack()
                bundle.take(single)
            yield bundle

    def _fits(self, pack: Pack, more: Pack) -> bool:
        few_enough = len(pack.episodes) + len(more.episodes) <= (self.most_episodes or math.inf)
        return not pack.episodes or (few_enough and pack.tokens_with(more) <= self.budget)

    def _fill(self, bundles: list[Pack], rounds: int) -> list[Pack]:
        """The dearest bundle first, each into the cheapest pack with room. If none has any, a round is added."""
        packs = [Pack() for _ in range(rounds * self.ranks)]
        cheapest = [(0.0, index) for index in range(len(packs))]
        for bundle in sorted(bundles, key=lambda own: -own.flops):
            full = []
            while cheapest and not self._fits(packs[cheapest[0][1]], bundle):
                full.append(heapq.heappop(cheapest))
            if not cheapest:
                cheapest = [(0.0, len(packs) + index) for index in range(self.ranks)]
                packs += [Pack() for _ in range(self.ranks)]
            _, index = heapq.heappop(cheapest)
            packs[index].take(bundle)
            for entry in [*full, (packs[index].flops, index)]:
                heapq.heappush(cheapest, entry)
        return sorted((pack for pack in packs if pack.episodes), key=lambda pack: -pack.flops)

    def _duration(self, packs: list[Pack]) -> float:
        overhead = 2 * self.shape.multiplied * min(_TOKENS_A_ROUND_COSTS, self.budget / 16)
        return sum(pack.flops + overhead for pack in packs[:: self.ranks])


def lock_step_flops(by_rank: Sequence[Sequence[float]]) -> float:
    """What the ranks could have computed in the time that their passes take."""
    return len(by_rank) * sum(map(max, zip_longest(*by_rank, fillvalue=0.0)))
