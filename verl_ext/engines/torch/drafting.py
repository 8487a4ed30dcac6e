"""Speculative decoding by n-gram lookup: guess a sequence's next tokens from earlier text, and check them in one pass.

A pass reads all the weights however few rows (tokens) it has, so extra rows are cheap when few sequences are left. A
draft only chooses which logits are computed early. Each token is still drawn with its own random number, so the answer
is the same as without drafts.
"""

from collections import Counter

_NGRAM_SIZES = 3, 2, 1
_MAX_CONTEXTS = 200_000
_MAX_DRAFT_TOKENS = 8

_Evidence = tuple[int, int, int]
"""How well founded a guess is, coarsely: the n-gram's size, how often the token followed it, and in what share."""


class _Followers:
    """Counts of the tokens that came after one n-gram."""

    __slots__ = ("counts", "likeliest", "total")

    def __init__(self, first: int) -> None:
        self.counts = {first: 0}
        self.likeliest = first
        self.total = 0

    def add(self, token: int) -> None:
        self.counts[token] = self.counts.get(token, 0) + 1
        self.total += 1
        if self.counts[token] >= self.counts[self.likeliest]:
            self.likeliest = token


class Drafter:
    """Learns n-grams from all the text that the engine sees, and drafts tokens where they are likely to be accepted."""

    def __init__(self, overhead_rows: int) -> None:
        """`overhead_rows` is the fixed cost of a forward pass, as a number of rows that would cost the same."""
        self._overhead_rows = overhead_rows
        self._followers: dict[tuple[int, ...], _Followers] = {}
        self._tries, self._hits = Counter[_Evidence](), Counter[_Evidence]()
        """By evidence, how many guesses were made and how many were right. Text that never repeats gets no drafts."""

    def learn(self, tokens: list[int], start: int) -> None:
        """Count the n-grams that end at `start` or later."""
        if len(self._followers) > _MAX_CONTEXTS:
            self._followers.clear()
        for position in range(start, len(tokens)):
            for size in _NGRAM_SIZES:
                context = tuple(tokens[max(position - size, 0) : position])
                if context not in self._followers:
                    self._followers[context] = _Followers(tokens[position])
                self._followers[context].add(tokens[position])

    def learn_sampled(self, tokens: list[int]) -> None:
        """Count the n-grams of the last token, and note whether it would have been guessed."""
        context = tokens[-_NGRAM_SIZES[0] - 1 : -1]  # the longest n-gram before the last token
        if guess := self._guess(context):
            token, evidence = guess
            self._tries[evidence] += 1
            if token == tokens[-1]:
                self._hits[evidence] += 1
        self.learn(tokens, len(tokens) - 1)

    def draft(self, tokens: list[int], rows: int, max_tokens: int) -> list[int]:
        """Return the guesses that are likely enough to be worth a row each, in a pass that already has `rows` rows."""
        # A guess costs one row. If it is right, it saves a later row and that row's share of the overhead.
        min_chance = rows / (rows + self._overhead_rows)
        context = tokens[-_NGRAM_SIZES[0] :]
        drafted: list[int] = []
        chance = 1.0  # that all guesses so far are right
        while len(drafted) < min(max_tokens, _MAX_DRAFT_TOKENS) and (guess := self._guess(context + drafted)):
            token, evidence = guess
            chance *= self._hits[evidence] / (self._tries[evidence] + 1)
            if chance < min_chance:
                break
            drafted.append(token)
        return drafted

    def _guess(self, tokens: list[int]) -> tuple[int, _Evidence] | None:
        """Return the likeliest token after the longest known n-gram, and the evidence for it."""
        for size in _NGRAM_SIZES:
            if followers := self._followers.get(tuple(tokens[-size:])):
                count = followers.counts[followers.likeliest]
                count_class = min(count.bit_length(), 4)  # 1, 2 to 3, 4 to 7, or more
                share_in_quarters = 4 * count // followers.total
                return followers.likeliest, (size, count_class, share_in_quarters)
        return None
