"""Rewrites English words for numbers, signs and arithmetic as digits and LaTeX."""

import re
from itertools import pairwise

from verl_ext.rewards.answers.notation import Rewrites, apply_rewrites

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_DENOMINATOR_NAMES = (
    "half third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth fifteenth "
    "sixteenth seventeenth eighteenth nineteenth twentieth"
)
CARDINALS = dict(zip(f"{_SMALL} {_TENS}".split(), [*range(20), *range(20, 100, 10)], strict=True))
SCALE_WORDS = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "quadrillion": 10**15}
DENOMINATORS = dict(zip(_DENOMINATOR_NAMES.split(), range(2, 21), strict=True))
# "halve" is what remains of "halves" without the plural s.
DENOMINATORS |= {"halve": 2, "quarter": 4, "hundredth": 100, "thousandth": 10**3, "millionth": 10**6}

# The grammar, from the smallest piece up.
_DIGIT = f"(?:{'|'.join(_SMALL.split()[:10])})\\b"
# "twelve", "forty-two"
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})(?:[- ]{_DIGIT})?|{_SMALL.replace(' ', '|')})\b"
_SCALE = rf"(?:{'|'.join(SCALE_WORDS)})\b"
# What may stand before a scale word: "forty-two", "three hundred and five", or the "a" of "a million"
_HUNDREDS = rf"(?:(?:{_BELOW_100}|a) hundred\b(?: (?:and )?{_BELOW_100})?|{_BELOW_100}|a(?= {_SCALE}))"
# "two million, three hundred thousand and five"
_INTEGER = rf"{_HUNDREDS}(?: {_SCALE}(?:(?:,| and)? {_HUNDREDS})?)*"
DENOMINATOR = f"(?:{'|'.join(DENOMINATORS)})"
"""The name of a denominator, such as "third"."""
# "a third", "two-fifths", "3 tenths", "half"
# "3 quarters" is left alone, since it means coins more often than a fraction.
_FRACTION = rf"(?:(?:one|an?)[- ]{DENOMINATOR}|(?:{_INTEGER}|\d{{1,9}}(?! quarters))[- ]{DENOMINATOR}s|half)\b"
# "forty-two", "three point one four"
_CARDINAL = rf"{_INTEGER}(?: point(?: {_DIGIT})+)?"
NUMBER_WORDS_PATTERN = rf"(?<![\w\\-])(?:{_FRACTION}|{_CARDINAL}(?: and {_FRACTION})?|a dozen\b)(?!-\w)"
NUMBER_IN_WORDS = re.compile(NUMBER_WORDS_PATTERN, re.IGNORECASE)
"""Any number in words, such as "two and a half". Part of a hyphenated word, as in "one-sided", is not one."""
ROUNDING_WORD = r"(?:decimal|significant|sig|d\.?p|s\.?f)\b"
"""A word which shows that the number before it is a precision, as in "to 2 decimal places"."""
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
    scales = [SCALE_WORDS[word] for word in re.findall(_SCALE, words.lower())]
    return all(earlier > later for earlier, later in pairwise(scales))


def _integer_value(words: str) -> int:
    """Return the value of a match of `_INTEGER`, or of digits."""
    total = 0
    unscaled = 0  # the value of the words since the last scale word
    for word in re.findall(r"\w+", words.lower()):
        if word in SCALE_WORDS:
            total += unscaled * SCALE_WORDS[word]
            unscaled = 0
        elif word == "hundred":
            unscaled *= 100
        elif word != "and":
            unscaled += int(word) if word.isdigit() else CARDINALS.get(word, 1)  # "a" counts as 1
    return total + unscaled


def _cardinal_in_digits(found: re.Match[str]) -> str:
    if not _is_well_formed(found[0]):
        return found[0]
    integer_words, _, decimal_words = found[0].lower().partition(" point ")
    integer = _integer_value(integer_words)
    decimals = "".join(str(CARDINALS[digit]) for digit in decimal_words.split())
    return f"{integer}.{decimals}" if decimals else str(integer)


def _fraction_in_digits(found: re.Match[str]) -> str:
    if not _is_well_formed(found[0]):
        return found[0]
    *numerator_words, denominator_word = re.split("[- ]", found[0].lower())
    numerator = _integer_value(" ".join(numerator_words)) if numerator_words else 1  # "half" may stand alone
    denominator = DENOMINATORS[denominator_word.removesuffix("s")]
    return rf"\frac{{{numerator}}}{{{denominator}}}"


_POSTFIX_OPERATORS = {"squared": "^2", "cubed": "^3", "factorial": "!"}
_LATEX_FRACTION = r"\\frac\{\d+\}\{\d+\}"
_DECIMAL = r"\d+(?:\.\d+)?"
_WORDS_TO_DIGITS: Rewrites = [
    # First, drop or replace the small words that would otherwise be misread.
    (r"(?i)\b(half) an? ", r"\1 "),  # half a million -> half million
    (r"(?i)(?<![\w.])a (?=dozen\b)", "1 "),  # a dozen -> 1 dozen
    (rf"(?i)(?<![\w.])(\d+|{_INTEGER}) and (?={_FRACTION})", r"\1 "),  # two and a half -> two a half
    # Then the numbers. Fractions go first, since their numerators would match as cardinals.
    (rf"(?i)(?<![\w\\.-]){_FRACTION}(?!-\w)", _fraction_in_digits),  # two thirds -> \frac{2}{3}
    (rf"(?i)(?<![\w\\-]){_CARDINAL}(?!-\w)", _cardinal_in_digits),  # twenty-one -> 21
    # The rest need digits beside them. Signs go before operators, since "minus" may be either.
    # x = negative 5 -> x = -5
    (r"(?i)(?:^|(?<=[=,(])|(?<= and)|(?<= or)(?<!plus or))( ?)(?:negative|minus|负) ?(?=[\d\\.])", r"\1-"),
    (r"(?i)^(?:positive|plus) (?=[\d\\.])", ""),  # positive 5 -> 5
    # 2 plus 3 -> 2+3
    (rf"(?i)(?:^|(?<=[\d}}]) )((?a:{'|'.join(OPERATORS)})) (?=[\d\\])", lambda found: OPERATORS[found[1].lower()]),
    (rf"(?<=\d) to (?=\d)(?!\d+ {ROUNDING_WORD})", "--"),  # 2 to 3 -> 2--3, a range or a ratio
    (r"(?<=\d) out of (?=\d)", "/"),  # 2 out of 3 -> 2/3
    (r"(?<=\d) (squared|cubed|factorial)$", lambda found: _POSTFIX_OPERATORS[found[1]]),  # 5 cubed -> 5^3
    (r"(?<=\d) to the power (?:of )?(-?\d+)$", r"^{\1}"),  # 2 to the power of 5 -> 2^{5}
    (rf"(?i)^(?:the )?square root of ({_DECIMAL})$", r"\\sqrt{\1}"),  # square root of 2 -> \sqrt{2}
    (rf"(?i)^(?:twice|double) (?={_DECIMAL}$)", r"2\\cdot "),  # twice 5 -> 2\cdot 5
    (rf"^({_LATEX_FRACTION}) of (?={_DECIMAL}$)", r"\1\\cdot "),  # \frac{1}{2} of 8 -> \frac{1}{2}\cdot 8
]


def words_to_digits(text: str) -> str:
    """Rewrite number words as digits. Other words stay as they are.

    >>> words_to_digits("negative twenty-one")
    '-21'
    """
    if not text.isascii() and not all(_is_well_formed(found[0]) for found in NUMBER_IN_WORDS.finditer(text)):
        return text.strip()  # rewriting only the numerator of a misspelt fraction would make it a whole number
    return apply_rewrites(text, _WORDS_TO_DIGITS)
