"""Guessing a sequence's next tokens from earlier text, its siblings' included, so that one pass can check several.

A pass reads all the weights however few rows it has, so rows are cheap in the tail of a batch. A guess only chooses
which logits are computed early: each token is still drawn with its own uniform number, and so is the same token.
"""

from collections import Counter
from collections.abc import Hashable

_CONTEXTS = 3, 2, 1
_MOST_CONTEXTS = 200_000
_LONGEST_DRAFT = 8


class _Followers:
    """The tokens that came after one context."""

    __slots__ = ("counts", "likeliest", "total")

    def __init__(self, first: int) -> None:
        self.counts, self.likeliest, self.total = {first: 0}, first, 0

    def add(self, token: int) -> None:
        self.counts[token] = self.counts.get(token, 0) + 1
        self.total += 1
        if self.counts[token] >= self.counts[self.likeliest]:
            self.likeliest = token


class Drafter:
    def __init__(self, overhead_rows: int) -> None:
        """`overhead_rows` is what a pass costs beside its rows, in rows."""
        self._overhead_rows = overhead_rows
        self._followers: dict[tuple[int, ...], _Followers] = {}
        self._tries, self._hits = Counter[Hashable](), Counter[Hashable]()
        """By kind of guess. They tell how far to trust one, so a text that never repeats gets no drafts."""

    def learn(self, tokens: list[int], start: int) -> None:
        """Take in the tokens from this position on."""
        if len(self._followers) > _MOST_CONTEXTS:
            self._followers.clear()
        for position in range(start, len(tokens)):
            for size in _CONTEXTS:
                context = tuple(tokens[max(position - size, 0) : position])
                if context not in self._followers:
                    self._followers[context] = _Followers(tokens[position])
                self._followers[context].add(tokens[position])

    def learn_sampled(self, tokens: list[int]) -> None:
        """Take in the last token, and note whether it would have been guessed."""
        if guess := self._guess(tokens[-_CONTEXTS[0] - 1 : -1]):
            self._tries[guess[1]] += 1
            self._hits[guess[1]] += guess[0] == tokens[-1]
        self.learn(tokens, len(tokens) - 1)

    def draft(self, tokens: list[int], rows: int, most: int) -> list[int]:
        """The tokens that are worth a row each, in a pass that has so many rows already."""
        worthwhile = rows / (rows + self._overhead_rows)  # a right guess saves a row and its share of the overhead
        text, chance, drafted = tokens[-_CONTEXTS[0] :], 1.0, list[int]()
        while len(drafted) < min(most, _LONGEST_DRAFT) and (guess := self._guess(text + drafted)):
            chance *= self._hits[guess[1]] / (self._tries[guess[1]] + 1)
            if chance < worthwhile:
                break
            drafted.append(guess[0])
        return drafted

    def _guess(self, tokens: list[int]) -> tuple[int, Hashable] | None:
        """The likeliest follower of the longest known context, and the kind of evidence for it."""
        for size in _CONTEXTS:
            if seen := self._followers.get(tuple(tokens[-size:])):
                count = seen.counts[seen.likeliest]
                return seen.likeliest, (size, min(count.bit_length(), 4), 4 * count // seen.total)
        return None
