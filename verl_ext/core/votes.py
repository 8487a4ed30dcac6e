"""Which predictions count as the same vote in maj@k. The driver runs this on a model's text, so all work is bounded."""

import re
from fractions import Fraction

INVALID = "[INVALID]"
"""The `pred` that verl gives a response without an answer."""
_MAX_NUMBER_LENGTH = 200
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<decimal>(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}})?)"
    r"|(?P<fraction>(?:\d+ )?\d+ ?/ ?\d+|(?:\d+ ?)?\\[dt]?frac(?:\{\d+\}\{\d+\}|\{\d\}\d|\d\{\d+\}|\d\d)))"
    r" ?(?P<percent>\\?%)?",
    re.ASCII,
)


def exact_number(text: str) -> Fraction | None:
    """Return the value of a text that is exactly one decimal, fraction or percentage, or else None."""
    text = re.sub(r"^(\\[dt]?frac\{)-", r"-\1", text)
    if len(text) > _MAX_NUMBER_LENGTH or not (found := _NUMBER.fullmatch(text)):
        return None
    if found["decimal"]:
        value = Fraction(found["decimal"].replace(",", ""))
    else:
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
        return bare.casefold() if len(bare) > 2 and bare.replace(" ", "").isalpha() else bare or text
    # 15 digits let the float 1/3 meet the text "1/3".
    return str(value) if value.denominator == 1 or not 1e-300 < abs(value) < 1e12 else f"{float(value):.15g}"
