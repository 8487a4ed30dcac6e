"""Rewrites English words for numbers, signs and arithmetic as digits and LaTeX."""

import re
from itertools import pairwise

from verl_ext.rewards.answers.notation import Rewrites, apply_rewrites

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_PARTS = (
    "half third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth fifteenth "
    "sixteenth seventeenth eighteenth nineteenth twentieth"
)
CARDINALS = dict(zip(f"{_SMALL} {_TENS}".split(), [*range(20), *range(20, 100, 10)], strict=True))
POWERS = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "quadrillion": 10**15}
DENOMINATORS = dict(zip(_PARTS.split(), range(2, 21), strict=True))
DENOMINATORS |= {"halve": 2, "quarter": 4, "hundredth": 100, "thousandth": 10**3, "millionth": 10**6}

_DIGIT = f"(?:{'|'.join(_SMALL.split()[:10])})\\b"
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})(?:[- ]{_DIGIT})?|{_SMALL.replace(' ', '|')})\b"
_POWER = rf"(?:{'|'.join(POWERS)})\b"
_GROUP = rf"(?:(?:{_BELOW_100}|a) hundred\b(?: (?:and )?{_BELOW_100})?|{_BELOW_100}|a(?= {_POWER}))"
_WHOLE = rf"{_GROUP}(?: {_POWER}(?:(?:,| and)? {_GROUP})?)*"
PART = f"(?:{'|'.join(DENOMINATORS)})"
"""The name of a denominator, such as "third"."""
# "3 quarters" is left alone, since it means coins more often than a fraction.
_FRACTION = rf"(?:(?:one|an?)[- ]{PART}|(?:{_WHOLE}|\d{{1,9}}(?! quarters))[- ]{PART}s|half)\b"
_CARDINAL = rf"{_WHOLE}(?: point(?: {_DIGIT})+)?"
IN_WORDS = rf"(?<![\w\\-])(?:{_FRACTION}|{_CARDINAL}(?: and {_FRACTION})?|a dozen\b)(?!-\w)"
NUMBER_IN_WORDS = re.compile(IN_WORDS, re.IGNORECASE)
"""A number in words."""
PRECISION = r"(?:decimal|significant|sig|d\.?p|s\.?f)\b"
OPERATORS = {
    "plus or minus": r"\pm ",
    "plus": "+",
    "minus": "-",
    "times": r"\times ",
    "multiplied by": r"\times ",
    "divided by": "/",
    "over": "/",
}


def _is_well_formed(words: str) -> bool:
    """Check what the grammar does not: that the letters are ASCII, and that the scale words descend.

    A pattern that ignores case also takes a dotless i for an i. "one thousand, two thousand" is not one number.
    """
    if not re.sub(r"\d", "", words).isascii():
        return False
    scales = [POWERS[word] for word in re.findall(_POWER, words.lower())]
    return all(earlier > later for earlier, later in pairwise(scales))


def _whole(words: str) -> int:
    total = group = 0
    for word in re.findall(r"\w+", words.lower()):
        if word in POWERS:
            total, group = total + group * POWERS[word], 0
        elif word == "hundred":
            group *= 100
        elif word != "and":
            group += int(word) if word.isdigit() else CARDINALS.get(word, 1)  # "a" counts as 1
    return total + group


def _cardinal(found: re.Match[str]) -> str:
    if not _is_well_formed(found[0]):
        return found[0]
    whole, point, decimals = found[0].lower().partition(" point ")
    return str(_whole(whole)) + "." * bool(point) + "".join(str(CARDINALS[digit]) for digit in decimals.split())


def _fraction(found: re.Match[str]) -> str:
    if not _is_well_formed(found[0]):
        return found[0]
    *numerator, part = re.split("[- ]", found[0].lower())
    return rf"\frac{{{_whole(' '.join(numerator) or 'one')}}}{{{DENOMINATORS[part.removesuffix('s')]}}}"


_FRAC = r"\\frac\{\d+\}\{\d+\}"
_NUMBER = r"\d+(?:\.\d+)?"
IN_DIGITS: Rewrites = [
    (r"(?i)\b(half) an? ", r"\1 "),
    (r"(?i)(?<![\w.])a (?=dozen\b)", "1 "),
    (rf"(?i)(?<![\w.])(\d+|{_WHOLE}) and (?={_FRACTION})", r"\1 "),  # a mixed number
    (rf"(?i)(?<![\w\\.-]){_FRACTION}(?!-\w)", _fraction),
    (rf"(?i)(?<![\w\\-]){_CARDINAL}(?!-\w)", _cardinal),
    (r"(?i)(?:^|(?<=[=,(])|(?<= and)|(?<= or)(?<!plus or))( ?)(?:negative|minus|负) ?(?=[\d\\.])", r"\1-"),
    (r"(?i)^(?:positive|plus) (?=[\d\\.])", ""),
    (rf"(?i)(?:^|(?<=[\d}}]) )((?a:{'|'.join(OPERATORS)})) (?=[\d\\])", lambda found: OPERATORS[found[1].lower()]),
    (rf"(?<=\d) to (?=\d)(?!\d+ {PRECISION})", "--"),  # a range or a ratio
    (r"(?<=\d) out of (?=\d)", "/"),
    (r"(?<=\d) (squared|cubed|factorial)$", lambda found: {"s": "^2", "c": "^3", "f": "!"}[found[1][0]]),
    (r"(?<=\d) to the power (?:of )?(-?\d+)$", r"^{\1}"),
    (rf"(?i)^(?:the )?square root of ({_NUMBER})$", r"\\sqrt{\1}"),
    (rf"(?i)^(?:twice|double) (?={_NUMBER}$)", r"2\\cdot "),
    (rf"^({_FRAC}) of (?={_NUMBER}$)", r"\1\\cdot "),
]


def in_digits(text: str) -> str:
    """Rewrite number words as digits. Unknown words stay, and keep the text from being read as a number.

    >>> in_digits("negative twenty-one")
    '-21'
    """
    if not text.isascii() and not all(_is_well_formed(found[0]) for found in NUMBER_IN_WORDS.finditer(text)):
        return text.strip()  # rewriting only the numerator of a misspelt fraction would make it a whole number
    return apply_rewrites(text, IN_DIGITS)
