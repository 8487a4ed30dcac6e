"""How much of what a chat template writes after the assistant's text the model has sampled already.

A turn keeps the token or string that stopped it. Where that is the template's end of turn, it must not come again.
"""

from typing import Any, NamedTuple

_TAIL = 48
"""Sampled tokens within which the end of a turn is looked for."""


class Overlap(NamedTuple):
    """Where a sampled turn and the template's text after it meet."""

    sampled: str = ""
    """The end of the turn's text, from where the template's begins."""
    covered: int = 0
    """Characters of the template's text that this stands for."""


class TurnEnds:
    """`closing` is what the template writes after a last turn, and `before_user` what it writes if the user goes on."""

    def __init__(self, tokenizer: Any, closing: str, before_user: str) -> None:
        self._tokenizer, self.before_user = tokenizer, before_user
        self._added = {str(token) for token in tokenizer.added_tokens_decoder.values()}
        first_tokens = [token for token in self._added if closing.lstrip().startswith(token)]
        # Some templates end the whole text too after a last turn, and some have no end of turn at all.
        ends = [closing.strip(), *closing.split()[:1], *sorted(first_tokens, key=len, reverse=True)]
        is_space = closing.isspace() and before_user.startswith(closing)
        self.end = closing if is_space else next((end for end in ends if before_user.lstrip().startswith(end)), "")
        """The end of a turn, without the space around it, unless space is all of it."""

    def overlap(self, tokens: list[int], has_stopped: bool, following: str) -> Overlap:
        """`has_stopped` is false for a turn that a limit cut off."""
        tail, last = self._decode(tokens[-_TAIL:]), self._decode(tokens[-1:])
        head = following[: len(self.before_user) + 2 * len(tail)]
        if has_stopped and (overlap := self._exact(tail, head)):
            return overlap
        if not self.end or not (head.startswith(self.end) or head.lstrip().startswith(self.end)):
            return Overlap()
        start = head.index(self.end)
        after = start + len(self.end)
        _, found, rest = tail.rpartition(self.end)
        overshoots = has_stopped and len(rest) < len(last)  # the token that completes a stop string may go on past it
        if found and (overshoots or (found.strip() and not rest.strip())):
            shared = max(size for size in range(len(rest) + 1) if head.startswith(rest[:size], after))
            return Overlap(found + rest, after + shared)
        if has_stopped and last in self._added and tokens[-1] in self._encode(self.end):  # it skipped the others
            return Overlap(last, start + self.end.rfind(last) + len(last))
        return Overlap()

    def _exact(self, tail: str, head: str) -> Overlap | None:
        indent = len(head) - len(head.lstrip())  # the model may leave that out
        for covered in range(min(len(head), indent + len(tail)), 0, -1):
            for text in (head[:covered], head[indent:covered]):
                if text and tail.endswith(text) and self._is_whole(head, covered):
                    return Overlap(text, covered)
        return None

    def _is_whole(self, head: str, covered: int) -> bool:
        """A stop string such as `<` or a newline may begin the end of a turn by chance."""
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
