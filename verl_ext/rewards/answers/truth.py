"""The expected answer, as the default scorer sees it, and the forms that any answer may take."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from verl_ext.rewards.answers.literals import read_date, read_identifier, with_base
from verl_ext.rewards.answers.notation import LONGEST, latex, plain
from verl_ext.rewards.answers.number_words import SPELLED, in_digits
from verl_ext.rewards.answers.parts import JOINT
from verl_ext.rewards.answers.quantities import CURRENCY, measures, read_quantity

_TIMES_OF_DAY = {"morning": "am", "afternoon": "pm", "evening": "pm", "noon": "12:00 pm", "midnight": "12:00 am"}


@lru_cache(maxsize=1024)
def as_math(text: str) -> str:
    """The text in the one notation in which values are compared."""
    text = re.sub(
        r"(?i)(?<=[\dk] )in the (morning|afternoon|evening)$|^(?:12(?::00)? )?(noon|midnight)$",
        lambda found: _TIMES_OF_DAY[(found[1] or found[2]).lower()],
        plain(text),
    )
    text = re.sub(r"(?i)^(?:an? )?(increase|decrease|loss|profit|gain)d? (?:of|by) (.+)", r"\2 \1", text)
    return with_base(latex(in_digits(latex(text))))


def is_formula(text: str) -> bool:
    """Whether it is mathematics, perhaps with units, rather than prose."""
    pieces = [piece.strip() for piece in re.split(rf"{JOINT}|\\approx", as_math(text[:LONGEST])) if piece.strip()]
    return bool(pieces) and all(read_quantity(piece) or measures(piece) for piece in pieces)


def is_words(text: str) -> bool:
    """Whether only its spelling matters: prose, a date, an identifier, or letters other than two variables."""
    text = plain(text)
    if spelled := SPELLED.match(text):  # "seven" is a number, "Seven Samurai" a name
        return not (is_formula(text) and text[spelled.end() :] == text[spelled.end() :].lower())
    letters = r"(?!(?:[abc]{2}|[xyz]{2}|[bcdf-hj-np-tv-x]{2}|mgh|pi)$)[^\W\d_]{2,}"
    is_named = re.fullmatch(letters, text) and not re.search(r"\d", as_math(text))
    return bool(is_named or read_date(text) or read_identifier(text) or not is_formula(text))


def count_parts(text: str) -> int:
    """2 for `1, 2`, `(1, 2)` and `1 ± 2`; 1 for `1,200`."""
    return 1 + len(re.findall(r"[,;]|\\pm|\b(?:and|or)\b", as_math(text[:LONGEST])))


@dataclass(frozen=True)
class Truth:
    """Its form tells what to look for in a sentence. Its value plays no part in that search."""

    text: str

    @cached_property
    def is_choice(self) -> bool:
        return bool(re.fullmatch(r"\(? ?[A-Ja-d] ?\)?", plain(self.text)))

    @cached_property
    def is_words(self) -> bool:
        return is_words(self.text)

    @cached_property
    def is_date(self) -> bool:
        return bool(read_date(plain(self.text)))

    @cached_property
    def is_identifier(self) -> bool:
        return bool(read_identifier(plain(self.text)))

    @cached_property
    def is_number(self) -> bool:
        text = re.sub(CURRENCY, "", as_math(self.text) if SPELLED.match(self.text) else plain(self.text))
        return not self.is_words and bool(re.match(r"[-+]?[\d.,/]+(?:$|[ %°eE\\])", text))

    @cached_property
    def is_fraction(self) -> bool:
        return bool(re.search(r"/|frac|^0?\.", plain(self.text)))

    @cached_property
    def has_factorial(self) -> bool:
        return not self.is_words and "!" in plain(self.text)

    @cached_property
    def parts(self) -> int:
        return 1 if self.is_words else count_parts(self.text)
