"""Reads the option letter of a multiple-choice answer."""

import re

from verl_ext.rewards.answers.notation import plain

# What shows that a letter is an option, unlike the "A" of "A dog barks": "B)", "B. Paris", "B because"
_AFTER_A_LETTER = r"$|[)\]]|[.:,;] |[-—] (?=\w\w)|\((?=\w\w)|(?=because|since|is (?:the|correct|right))"
CHOICE = re.compile(rf"[(\[]? ?([A-Ja-j]) ?(?:{_AFTER_A_LETTER})")
SECOND_CHOICE = re.compile(r"(?:^|\bor|\band|[,/&]|maybe|perhaps) ?(?:maybe |option )?\(?[A-J](?:[).,]|$| or| and)")
"""Another option in the text after the first, as in "(A) or (B)"."""
REJECTED = re.compile(r"(?:^| )is(?:n't| not| wrong| incorrect| the wrong)")
"""The text after an option that is being ruled out, as in "(A) is wrong"."""


def read_choice(text: str) -> str | None:
    """Return the letter in `B`, `(b)`, `Option B` or `B. Paris`, or None if the text rejects it or adds another."""
    text = re.sub(r"(?i)^(?:option|choice) ", "", plain(text))
    if not (found := CHOICE.match(text)):
        return None
    rest = text[found.end() :]
    return None if SECOND_CHOICE.search(rest) or REJECTED.match(rest) else found[1].upper()
