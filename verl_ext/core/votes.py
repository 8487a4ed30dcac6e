"""Which predictions count as the same vote in maj@k. The driver runs this on a model's text, so all work is bounded."""

import re
from fractions import Fraction

INVALID = "[INVALID]"
"""The `pred` that verl gives a response without an answer."""
_MAX_NUMBER_LENGTH = 200
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"  # 1,234.5 or 12. or .5
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<decimal>(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}})?)"
    r"|(?P<fraction>(?:\d+ )?\d+ ?/ ?\d+|(?:\d+ ?)?\\[dt]?frac(?:\{\d+\}\{\d+\}|\{\d\}\d|\d\{\d+\}|\d\d)))"
    r" ?(?P<percent>\\?%)?",
    re.ASCII,
)
r"""A decimal (`-1.5e3`), a fraction (`3/4`, `1 3/4`, `\frac{3}{4}`, `1\dfrac34`), or either as a percentage (`5\%`)."""


def exact_number(text: str) -> Fraction | None:
    """Return the value of a text that is exactly one decimal, fraction or percentage, or else None."""
    text = re.sub(r"^(\\[dt]?frac\{)-", r"-\1", text)  # \frac{-1}{2} becomes -\frac{1}{2}
    if len(text) > _MAX_NUMBER_LENGTH or not (found := _NUMBER.fullmatch(text)):
        return None
    if found["decimal"]:
        value = Fraction(found["decimal"].replace(",", ""))
    else:
        # `whole` has the 1 of `1 3/4`, if any. Directly after `frac`, a digit stands alone: `\frac34` is 3/4.
        *whole, numerator, denominator = map(int, re.findall(r"(?<=frac)\d|\d+", found["fraction"]))
        if not denominator:
            return None
        value = sum(whole) + Fraction(numerator, denominator)
    return value * (-1 if found["sign"] == "-" else 1) / (100 if found["percent"] else 1)


def vote_key(pred: object) -> str | None:
    """Return a text that equal predictions share, or None if there is no prediction.

    >>> {vote_key(half) for half in (0.5, "0.50", "1/2", "$50%$")}
    {'0.5'}
    """
    if isinstance(pred, list | tuple):
        return f"[{', '.join(str(vote_key(item)) for item in pred)}]" if pred else None
    text = " ".join(str(pred).replace("−", "-").split())
    if pred is None or pred != pred or text in ("", INVALID):  # NaN differs from itself
        return None
    bare = text.removesuffix(".").strip("$* ")
    if (value := exact_number(bare)) is None:
        is_words = len(bare) > 2 and bare.replace(" ", "").isalpha()  # "Yes" is "yes", but "X" is not "x"
        if is_words:
            return bare.casefold()
        return bare or text
    if value.denominator == 1 or not 1e-300 < abs(value) < 1e12:  # a float could merge different values
        return str(value)
    return f"{float(value):.15g}"  # With 15 digits, the float 1/3 and the text "1/3" get the same key.
