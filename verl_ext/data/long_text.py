"""Tokenises only the part of a long text that matters, and gives the tokens that the whole text would have given.

A tokenizer needs about 300 bytes of memory for each character. So a text of megabytes is read through a window, which
doubles until the result is certain. If no window is enough, as with text that the tokenizer mostly drops, the whole
text is tokenised.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

_MARGIN = 64
"""How many tokens next to a cut are not trusted to equal those of the whole text."""
_MAX_TOKENS_PER_CHARACTER = 4
"""A character is at most 4 bytes of UTF-8, and a token is at least a byte."""


class _Token(NamedTuple):
    """A token, with its span in the text in characters."""

    id: int
    start: int
    end: int
    starts_word: bool


class WindowedTokenizer:
    """Wraps a tokenizer to count or cut very long texts cheaply. `specials` means `add_special_tokens`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def whole(self, text: str, specials: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=specials, verbose=False)

    def encode_unless_far_over(self, text: str, limit: int, specials: bool = False) -> list[int] | None:
        """Return all the text's tokens, or None as soon as a window proves that they exceed the limit."""
        for size in _window_sizes(text, limit):
            untrusted = _MARGIN + _MAX_TOKENS_PER_CHARACTER * self._reach
            if len(self.whole(self._beginning(text, size))) > limit + untrusted:
                return None
        return self.whole(text, specials)

    def first(self, text: str, count: int, specials: bool = False) -> list[int]:
        """Return the text's first `count` tokens."""
        for size in _window_sizes(text, count) if self._has_offsets else ():
            tokens = self._tokens(self._beginning(text, size), specials)
            # The first tokens are certain once enough others follow them that are themselves far from the cut.
            trusted = [token for token in tokens[count:] if 0 < token.end <= size - self._reach]
            if len(trusted) > _MARGIN and any(map(self._is_boundary, trusted)):
                return [token.id for token in tokens[:count]]
        return self.whole(text, specials)[:count]

    def last(self, text: str, count: int, specials: bool = False) -> list[int]:
        """Return the text's last `count` tokens."""
        return self.whole(self.ending(text, count), specials)[-count:] if count else []

    def ending(self, text: str, count: int) -> str:
        """Return a shorter text whose last `count` tokens are the same.

        The text is cut where a probe shows that the tokens after the cut soon equal those of the whole text. Within a
        repeating pattern they never do, so the pattern is shortened instead.
        """
        size = _first_window(count)
        while 2 * size < len(text) and self._has_offsets:
            start = len(text) - size
            probe_size = 8 * self._reach
            if self._resynchronises(text[start : start + probe_size]):
                if sum(token.start >= probe_size for token in self._tokens(text[start:])) >= count:
                    return text[start:]
            elif len(shorter := self._with_fewer_repeats(text, start, count)) < len(text):
                text = shorter
                continue
            size *= 2
        return text

    @property
    def _has_offsets(self) -> bool:
        return getattr(self._tokenizer, "is_fast", False)

    @cached_property
    def _is_bpe(self) -> bool:
        return type(self._tokenizer.backend_tokenizer.model).__name__ == "BPE"

    @cached_property
    def _reach(self) -> int:
        """How many characters from a cut the tokens may change: the length of the longest token.

        It is at least 128, since WordPiece makes one unknown token of a word of over 100 characters.
        """
        return max(128, *map(len, self._tokenizer.get_vocab()))

    def _is_boundary(self, token: _Token) -> bool:
        """Say whether it is safe to cut before a token. BPE merges only neighbours; other models score whole words."""
        return self._is_bpe or token.starts_word

    def _tokens(self, text: str, specials: bool = False) -> list[_Token]:
        encoded = self._tokenizer(text, add_special_tokens=specials, return_offsets_mapping=True, verbose=False)
        words = encoded.word_ids()
        entries = zip(encoded["input_ids"], encoded["offset_mapping"], words, [None, *words], strict=False)
        return [_Token(token, start, end, word != before) for token, (start, end), word, before in entries]

    def _beginning(self, text: str, size: int) -> str:
        """Return the first `size` characters, and enough of the rest that they tokenise as in the whole text.

        A special token may swallow all the space before it, so space at the cut is followed to its end. Of a long run
        of space, only the line breaks are kept.
        """
        end = len(text) - len(text[size:].lstrip())
        space = text[size:end]
        if len(space) > self._reach:
            space = "".join(line_break for line_break in "\r\n" if line_break in space)
        return text[:size] + space + text[end : end + self._reach]

    def _resynchronises(self, probe: str) -> bool:
        """Say whether tokenising from any of the probe's first characters soon reaches one and the same token.

        From that token on, the text before the probe has no effect. In a run of one letter there is no such token.
        """
        tokens = self._tokens(probe)
        indent = len(probe) - len(probe.lstrip())  # a special token before the probe may swallow this space
        inner = range(indent + self._reach, len(probe) - 2 * self._reach)
        shared = {token for token in tokens if token.start in inner and self._is_boundary(token)}
        # Whatever precedes the probe, some token of the whole text begins at one of these offsets.
        starts = {*range(max((token.end - token.start for token in tokens), default=0) + 1)}
        starts.update(*(range(token.start, token.end + 1) for token in tokens[:4]))
        for start in sorted(starts - {0}):
            if not shared:
                break
            moved = self._tokens(probe[start:])
            shared &= {token._replace(start=token.start + start, end=token.end + start) for token in moved}
        return bool(shared)

    def _with_fewer_repeats(self, text: str, at: int, count: int) -> str:
        """Shorten the repeating pattern at position `at`, such as `ababab...`, or return the text if there is none.

        Only whole cycles of tokens are removed, which leaves the last `count` tokens unchanged.
        """
        probe = text[at : at + 8 * self._reach]
        period = probe.find(probe[: len(probe) // 2], 1)  # the pattern's length in characters
        if not self._is_bpe or period < 0 or probe[period:] != probe[:-period]:
            return text
        block = probe[:period] * (len(probe) // period)
        if not (cycle := self._cycle(block * 4, period)):
            return text
        cycle_characters, cycle_tokens = cycle
        start = end = at
        while text.endswith(block, 0, start):
            start -= len(block)
        while text.startswith(block, end):
            end += len(block)
        inner_cycles = (end - start - 2 * len(block)) // cycle_characters  # without a block at each end of the run
        needed_cycles = (count + _MARGIN) // cycle_tokens + 1
        spare_cycles = max(inner_cycles - needed_cycles, 0)
        return text[:start] + text[start + spare_cycles * cycle_characters :]

    def _cycle(self, run: str, period: int) -> tuple[int, int] | None:
        """Return after how many characters and how many tokens both the text and its tokens repeat."""
        # Only the middle half is read, since the tokens near either end may differ.
        tokens = [token for token in self._tokens(run) if len(run) // 4 <= token.start < len(run) * 3 // 4]
        for step in range(1, len(tokens) // 2):
            length = tokens[step].start - tokens[0].start
            pairs = zip(tokens, tokens[step:], strict=False)
            if length and length % period == 0 and all(a.id == b.id and b.start - a.start == length for a, b in pairs):
                return length, step
        return None


def is_long(text: str, count: int) -> bool:
    """Say whether the text is long enough that a window for `count` tokens saves work."""
    return len(text) > 2 * _first_window(count)


def _first_window(count: int) -> int:
    """Return a number of characters that in ordinary text holds well over `count` tokens."""
    return 6 * max(count, 0) + 4096


def _window_sizes(text: str, count: int) -> Iterator[int]:
    size = _first_window(count)
    while 2 * size < len(text):
        yield size
        size *= 2
