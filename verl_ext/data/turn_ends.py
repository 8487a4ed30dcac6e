"""Joins a sampled turn to the text that the chat template writes after it, without doubling the end of turn.

A sampled turn keeps the token or string that stopped it. If that is the template's end of turn, such as `<|im_end|>`,
the template's text must be appended without it.
"""

from typing import Any, NamedTuple

_TAIL_TOKENS = 48
"""How many of a turn's last tokens are searched for the end of turn."""


class Overlap(NamedTuple):
    """The text that both ends a sampled turn and begins what the template writes next."""

    sampled: str = ""
    """The shared text, as the model wrote it."""
    covered: int = 0
    """How many characters of the template's text it replaces."""


class TurnEnds:
    """Knows how one chat template ends the assistant's turn, and finds how much of that the model has sampled."""

    def __init__(self, tokenizer: Any, closing: str, before_user: str) -> None:
        """`closing` is the template's text after a last turn, and `before_user` its text up to a next user message."""
        self._tokenizer, self.closing, self.before_user = tokenizer, closing, before_user
        self._added = {str(token) for token in tokenizer.added_tokens_decoder.values()}
        first_tokens = [token for token in self._added if closing.lstrip().startswith(token)]
        # The marker is what `closing` and `before_user` both start with. `closing` may go on with an end-of-text token,
        # so shorter candidates are tried too. Some templates have no marker at all.
        ends = [closing.strip(), *closing.split()[:1], *sorted(first_tokens, key=len, reverse=True)]
        is_space = closing.isspace() and before_user.startswith(closing)
        self.end = closing if is_space else next((end for end in ends if before_user.lstrip().startswith(end)), "")
        """The end-of-turn marker, without the space around it, unless it consists of space alone."""

    def overlap(self, tokens: list[int], has_stopped: bool, following: str) -> Overlap:
        """Find the overlap of a turn's tokens with the template's `following` text.

        `has_stopped` is true if a stop token or string ended the turn, and false if a length limit cut it off.
        """
        tail = self._decode(tokens[-_TAIL_TOKENS:])
        last = self._decode(tokens[-1:])
        head = following[: len(self.before_user) + 2 * len(tail)]
        if has_stopped and (overlap := self._exact(tail, head)):
            return overlap
        if not self.end or not (head.startswith(self.end) or head.lstrip().startswith(self.end)):
            return Overlap()
        start = head.index(self.end)
        after = start + len(self.end)
        # The model may have sampled the marker and then a little more, which is `rest`.
        _, found, rest = tail.rpartition(self.end)
        overshoots = has_stopped and len(rest) < len(last)  # the token that completes a stop string may go on past it
        if found and (overshoots or (found.strip() and not rest.strip())):
            shared = max(size for size in range(len(rest) + 1) if head.startswith(rest[:size], after))
            return Overlap(found + rest, after + shared)
        # The marker may be several special tokens, of which the model sampled only one.
        if has_stopped and last in self._added and tokens[-1] in self._encode(self.end):
            return Overlap(last, start + self.end.rfind(last) + len(last))
        return Overlap()

    def _exact(self, tail: str, head: str) -> Overlap | None:
        """Return the longest overlap in which the turn's `tail` ends exactly as the template's `head` begins."""
        indent = len(head) - len(head.lstrip())  # the model need not have sampled this leading space
        for covered in range(min(len(head), indent + len(tail)), 0, -1):
            for text in (head[:covered], head[indent:covered]):
                if text and tail.endswith(text) and self._is_real_overlap(head, covered):
                    return Overlap(text, covered)
        return None

    def _is_real_overlap(self, head: str, covered: int) -> bool:
        """Say whether an overlap is real. A stop string such as `<` or a newline may match the template by chance."""
        text = head[:covered]
        if self.end and self.end in text:
            return True
        if text.isspace():
            return not self.end.strip()
        part = self._encode(text)
        return self._encode(head)[: len(part)] == part

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)
