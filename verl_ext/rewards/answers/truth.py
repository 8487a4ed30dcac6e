"""The ground truth as the default scorer sees it, and tests for the form of a truth or an answer."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from verl_ext.rewards.answers.literals import normalise_base, read_date, read_identifier
from verl_ext.rewards.answers.notation import MAX_ANSWER_CHARS, plain, to_latex
from verl_ext.rewards.answers.number_words import NUMBER_IN_WORDS, words_to_digits
from verl_ext.rewards.answers.parts import LIST_SEPARATOR
from verl_ext.rewards.answers.quantities import CURRENCY, read_mixed_units, read_quantity

_TIMES_OF_DAY = {"morning": "am", "afternoon": "pm", "evening": "pm", "noon": "12:00 pm", "midnight": "12:00 am"}


@lru_cache(maxsize=1024)
def as_math(text: str) -> str:
    """Normalise a text into the one notation in which values are compared."""
    # 3 in the afternoon -> 3 pm
    text = re.sub(
        r"(?i)(?<=[\dk] )in the ((?a:morning|afternoon|evening))$|^(?:12(?::00)? )?((?a:noon|midnight))$",
        lambda found: _TIMES_OF_DAY[(found[1] or found[2]).lower()],
        plain(text),
    )
    # a loss of 5 -> 5 loss
    text = re.sub(r"(?i)^(?:an? )?(increase|decrease|loss|profit|gain)d? (?:of|by) (.+)", r"\2 \1", text)
    # Each of the two rewrites may produce input for the other, so `to_latex` runs again.
    return normalise_base(to_latex(words_to_digits(to_latex(text))))


def is_formula(text: str) -> bool:
    """Return whether a text is mathematics, perhaps with units, rather than prose."""
    pieces = [
        piece.strip()
        for piece in re.split(rf"{LIST_SEPARATOR}|\\approx", as_math(text[:MAX_ANSWER_CHARS]))
        if piece.strip()
    ]
    return bool(pieces) and all(read_quantity(piece) or read_mixed_units(piece) for piece in pieces)


def is_words(text: str) -> bool:
    """Return whether a text is compared by its spelling and not by its value: prose, a date or an identifier."""
    text = plain(text)
    if number := NUMBER_IN_WORDS.match(text):  # "seven" is a number, but "Seven Samurai" is a name
        rest = text[number.end() :]
        return not (is_formula(text) and rest == rest.lower())
    # Two or more letters, unless they look like a product of variables: "ab", "xy", "mn"
    letters = r"(?!(?:[abc]{2}|[xyz]{2}|[bcdf-hj-np-tv-x]{2}|mgh|pi)$)[^\W\d_]{2,}"
    is_one_word = re.fullmatch(letters, text) and not re.search(r"\d", as_math(text))  # "noon" has a value
    return bool(is_one_word or read_date(text) or read_identifier(text) or not is_formula(text))


def count_parts(text: str) -> int:
    """Count the values in an answer: 2 for `1, 2`, `(1, 2)` and `1 ± 2`, but 1 for `1,200`."""
    return 1 + len(re.findall(r"[,;]|\\pm|\b(?:and|or)\b", as_math(text[:MAX_ANSWER_CHARS])))


@dataclass(frozen=True)
class Truth:
    """An expected answer, with properties that describe its form.

    The form tells the extraction what to look for in a response. The value plays no part in that search.
    """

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
        """Whether it is a plain number, perhaps with a unit: "1,200", "$5", "3/4", "seven", "5 km"."""
        text = re.sub(CURRENCY, "", as_math(self.text) if NUMBER_IN_WORDS.match(self.text) else plain(self.text))
        return not self.is_words and bool(re.match(r"[-+]?[\d.,/]+(?:$|[ %°eE\\])", text))

    @cached_property
    def is_fraction(self) -> bool:
        """Whether it is a fraction or a decimal below 1, so that "3 out of 4" may be meant as one value."""
        return bool(re.search(r"/|frac|^0?\.", plain(self.text)))

    @cached_property
    def has_factorial(self) -> bool:
        return not self.is_words and "!" in plain(self.text)

    @cached_property
    def parts(self) -> int:
        return 1 if self.is_words else count_parts(self.text)
