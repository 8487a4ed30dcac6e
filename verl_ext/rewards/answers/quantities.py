"""Parses one answer as a `Quantity`: a value with a scale, a unit and labels.

A *label* is a word that only describes the value, such as "apples" or "north". Fillers such as "in total" are dropped.
If a word changes the value, as in "5 or more", the answer is not a quantity.
"""

import re
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import zip_longest

from verl_ext.rewards.answers.notation import CJK, WORD, Rewrites, apply_rewrites
from verl_ext.rewards.answers.number_words import DENOMINATOR, SCALE_WORDS
from verl_ext.rewards.answers.units import ABBREVIATIONS, DIMENSIONS, Unit, symbol_of

SCALES = {name: Fraction(size) for name, size in SCALE_WORDS.items()} | {
    name: Fraction(size)
    for names, size in {
        "%": "1/100",
        "‰": "1/1000",
        "ten": "10",
        "dozen doz": "12",
        "gross": "144",
        "hundred 百": "100",
        "grand k 千": "1e3",
        "万": "1e4",
        "lakh": "1e5",
        "crore": "1e7",
        "亿": "1e8",
        "bn": "1e9",
    }.items()
    for name in names.split()
}
FILLER = re.compile(
    r"an?|the|of|in|on|at|to|for|from|by|with|as|so|is|are|was|were|it|its|his|her|their|each|every|all|total|overall"
    r"|altogether|remaining|long|approx|approximately|exactly|rounded|only|units?|o'clock|ad|ce"
)
"""Words that say nothing about the value."""
CHANGES_THE_VALUE = re.compile(
    r"or|nor|not|no|never|\w+n't|cannot|if|unless|except|plus|minus|least|most|maybe|perhaps|squared|cubed|factorial"
    rf"|doubled|tripled|halved|negated|reversed|inverted|repeating|recurring|ish|mod|modulo|tops"
    rf"|\w+illion(?:th)?s?|{DENOMINATOR}s(?<!quarters)"
    rf"|{CJK}*(?:以上|以下|或|不|半|平方$){CJK}*"
)
CHANGES_IT_IF_LAST = re.compile(
    rf"negative|than|max|maximum|minimum|power|root|reciprocal|inverse|below|under|over|and|half|twice|{DENOMINATOR}(?<!quarter)"
)
"""Words that change the value only at the end. Elsewhere they may describe a noun, as in `5 negative numbers`."""
REJECTION = re.compile(
    r"\b(?:is|was|be) (?:wrong|incorrect|false|too)\b"
    r"|\b(?:than|of|times|by) [b-z]$|\bto the (?:second|third|(?!nor|sou)\w+th)$"
)
"""Phrases that deny the value ("is wrong"), or make it part of a formula ("times x", "to the fourth")."""
SYNONYMS = {"people": "person", "children": "child", "men": "man", "women": "woman", "teeth": "tooth", "mice": "mouse"}
SYNONYMS |= {"bce": "bc", "fewer": "less", "gain": "profit", "anticlockwise": "counterclockwise", "pcs": "piece"}
SYNONYMS |= {"pts": "point", "leaves": "leaf", "loaves": "loaf", "shelves": "shelf", "knives": "knife"}
_UNIT_QUALIFIERS = {"light": "light", "nautical": "nautical", "fluid": "fluid", "fl": "fluid"}
"""Words that make another unit of the one that follows, as in "light year"."""
COMPASS = {"N": "north", "S": "south", "E": "east", "W": "west"}
DIRECTIONS = re.compile(
    r"(?:north|south)?(?:east|west)?|(?:counter)?clockwise|up|down|below|bc|am|pm|increas|decreas|profit|loss"
)
"""The stems of labels that tell a value from its opposite, as a sign does. An answer may not leave them out."""

CURRENCY = r"\\\$|[€£¥₹]|\b(?:USD|EUR|GBP|Rs\.?) ?(?=\d)"
_TOKEN = rf"(?:°[CF]\b|[°%‰¢/]|''?|\\cdot|[万亿千百]|{CJK}+|[^\W\d_]+(?:['-][^\W\d_]+)*\.?)"
_EXPONENT = r" ?\^ ?(?:\{ ?-?\d ?\}|\d)"
TOKEN = re.compile(rf"({_TOKEN})({_EXPONENT})?")
"""A word or symbol after a value, and its exponent if it has one: "km", "%", "/", "s^2"."""
TAIL = re.compile(
    rf"(?:(?<=[\d}})\]!])|(?<=\\pi)|(?<=\d[a-z])(?= [a-z]{{4}}))(?:[ (-]{{0,2}}(?>{_TOKEN})(?:{_EXPONENT})?\)?)++$"
)
"""The words and symbols that follow a value, up to the end: the " km/h north" of "5 km/h north"."""
SPELLINGS: Rewrites = [
    # degrees Celsius -> °C
    (r"(?i)(?:°|\bdeg(?:rees?|\.)?) ?(C|F)(?:elsius|entigrade|ahrenheit)?\b", lambda found: f"°{found[1].upper()}"),
    (r"(?:°|\bdegrees?) ?(?=K\b|[Kk]elvin)", " "),  # degrees Kelvin -> Kelvin
    # 5 km N -> 5 km north
    (r"(°|degrees?|\bk?m|\bmi|miles?) ?([NSEW])$", lambda found: f"{found[1]} {COMPASS[found[2]]}"),
    (r"(?i)\b(north|south)[- ](east|west)|\b(counter|anti)[- ](clockwise)", r"\1\2\3\4"),  # north-east -> northeast
    (r"(?i)(?<![a-z])([ap])\. ?m\b\.?", r"\1m"),  # p.m. -> pm
    (r"\b(?:B\. ?C\b\.?(?:E\b\.?)?|(A\. ?D|C\. ?E)\b\.?)", lambda found: "AD" if found[1] else "BC"),
    (r"^AD (\d+)$", r"\1 AD"),
    (rf"(?<![a-z])(?:{'|'.join(ABBREVIATIONS)})\b", lambda found: ABBREVIATIONS[found[0]]),  # mph -> mi/h
    (r"\ban? (?=(?:second|minute|hour|day|week|month|year)$)", "per "),  # an hour -> per hour
    (r"^(\d.*) below (?:0|zero)$", r"-\1"),
    (r" above (?:0|zero)$", ""),
    # 5 \frac{m}{s} -> 5 m/s
    (r"(?<=\d) ?\\[dt]?frac\{ ?([^\W\d][^{}]*(?:\{-?\d\} ?)?)\}\{ ?([^\W\d][^{}]*(?:\{-?\d\} ?)?)\}$", r" \1/\2"),
    (r"(?<=\d)([KMB])$", lambda found: {"K": " thousand", "M": " million", "B": " billion"}[found[1]]),
]


@dataclass(frozen=True)
class Quantity:
    """A value and the words that go with it.

    `1.5 million km north` has the value "1.5", the scale 1,000,000, the unit km and the label "north".
    """

    value: str
    scale: Fraction = Fraction(1)
    unit: Unit = frozenset()
    labels: frozenset[str] = frozenset()
    """The stems of all other words, such as the thing that is counted."""

    @property
    def directions(self) -> set[str]:
        return set(filter(DIRECTIONS.fullmatch, self.labels))

    @property
    def dimension(self) -> str | None:
        return DIMENSIONS[next(iter(self.unit))[0]] if len(self.unit) == 1 else None


@lru_cache(maxsize=1024)
def read_quantity(text: str) -> Quantity | None:
    """Parse a quantity. A formula is one with only a value. Return None for prose, or if words change the value."""
    original = text
    text = apply_rewrites(text, SPELLINGS)
    currencies = " ".join(dict.fromkeys(re.findall(CURRENCY, text)))
    text = re.sub(CURRENCY, "", text).strip()
    if tail := _tail(text):
        value = text.removesuffix(tail).strip()
        if not WORD.search(value) and (quantity := _with_tail(value, tail, currencies)):
            return quantity
    # No unit or label could be split off, so the whole text is the value, unless it is prose.
    text = re.sub(CURRENCY, "", original).strip()
    return None if not text or WORD.search(text) else _with_tail(text, "", currencies)


def read_mixed_units(text: str) -> list[Quantity]:
    """Return the parts of one amount in mixed units, such as `2 hours and 30 minutes`, or an empty list."""
    # Split wherever a number follows a unit.
    pieces = re.split(r"(?<=[A-Za-z.°'])(?<!\d\.)(?:,? and |,? ?)(?=\d)", text)
    parts = [part for piece in pieces if (part := read_quantity(piece)) and part.dimension not in (None, "other")]
    is_one_amount = len({part.dimension for part in parts}) == 1 and len({part.unit for part in parts}) == len(pieces)
    return parts if len(parts) > 1 and is_one_amount and "=" not in text else []


def _tail(text: str) -> str:
    r"""Return the words after the value, or "" if its letters belong to a formula.

    They do in `\pi r^2 h`, `\frac{1}{2}mg`, `2C` and `5-m`.
    """
    if not (found := TAIL.search(text)):
        return ""
    value, tail = text[: found.start()], found[0]
    if re.match(r" ?(?:-|/|\\cdot)", tail):  # an operator, unless a word follows, as in "5-year" or "5/hour"
        return tail if re.match(r"[-/][a-z]{3}", tail) else ""
    if re.search(r"[^\W\d_]{3}|[°%‰]|^ (?:[cmk]m|ft|kg)\b", tail):  # plainly a word or a unit
        return tail
    if re.fullmatch(r"\d{3}0s", text):  # a decade such as "1990s", not seconds
        return ""
    has_variables = re.search(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", value))
    is_attached = re.match(r"[A-Z]\b|\(", tail) or (tail[0].isalpha() and not re.fullmatch(r"[-+]?[\d.:]+", value))
    return "" if has_variables or is_attached else tail


def _with_tail(value: str, tail: str, currencies: str) -> Quantity | None:
    """Read the tail as scales, then a unit, then labels. Return None if a word is none of these."""
    # Pairs of a word and its exponent: "m/s^2" gives ("m", 1), ("/", 1) and ("s", 2).
    tokens = [(word.rstrip("."), int(re.sub(r"[^-\d]", "", power) or 1)) for word, power in TOKEN.findall(tail)]
    scale = Fraction(1)
    while tokens and tokens[0][1] == 1 and (name := _scale_name(tokens[0][0])) in SCALES:
        scale *= SCALES[name]
        tokens = tokens[1:]
    powers, tokens = _leading_unit(tokens)
    for currency in currencies.split():
        symbol = symbol_of(currency.rstrip(".")) or currency
        if not powers.keys() & {symbol, {"£": "pound", "¥": "yen"}.get(symbol)}:  # "$5 dollars" has the unit once
            powers[symbol] += 1
    follows_plain_number = tail.startswith(" ") and re.fullmatch(r"[-+]?[\d.:]+", value)
    labels = _labels(tokens, may_be_variables=not follows_plain_number)
    return None if labels is None else Quantity(value, scale, frozenset(powers.items()), labels)


def _scale_name(word: str) -> str:
    """Return the word as `SCALES` would list it. A capital K stays, since it means kelvin and not thousand."""
    return word if word == "K" else word.lower().removesuffix("s")


def _leading_unit(tokens: list[tuple[str, int]]) -> tuple[Counter[str], list[tuple[str, int]]]:
    """Return the powers of the known units among the first words, and the words that remain.

    "square feet per hour of work" gives {"ft": 2, "h": -1}, and leaves "of work".
    """
    powers = Counter[str]()
    others: list[tuple[str, int]] = []
    sign = 1  # -1 after "/" or "per"
    exponent = 1  # for the next unit, after "square" or "cubic"
    last_symbol: str | None = None  # the unit to which "squared" or "cubed" would apply
    words = [word for word, _ in tokens]
    for index, (word, power) in enumerate(tokens):
        following = words[index + 1] if index + 1 < len(words) else ""
        is_preposition = word == "in" and power == 1 and following not in ("", "/", "per", "long", "squared")
        if word in ("/", "per") and following:
            sign = -1
        elif word in ("square", "sq", "cubic", "cu") and symbol_of(following):
            exponent = 2 if word in ("square", "sq") else 3
        elif word in _UNIT_QUALIFIERS and symbol_of(following):
            powers[_UNIT_QUALIFIERS[word]] += sign
        elif word in ("squared", "cubed") and last_symbol:
            powers[last_symbol] *= 2 if word == "squared" else 3
        elif not is_preposition and (last_symbol := symbol_of(word)):
            powers[last_symbol] += sign * exponent * power
            exponent = 1
        elif FILLER.fullmatch(word.lower()) and not word.startswith("unit"):
            return powers, others + tokens[index:]
        elif word.startswith("unit") and (power > 1 or following in ("squared", "cubed")):
            skipped = 2 if power == 1 else 1  # neither "units squared" nor "units^2" says anything
            return powers, others + tokens[index + skipped :]
        elif word != r"\cdot":
            others.append((word if sign > 0 else f"/{word}", power))
    return powers, others


def _labels(tokens: list[tuple[str, int]], may_be_variables: bool) -> frozenset[str] | None:
    """Return the stems of the words, or None if a word changes the value or may be a variable."""
    words = [word.lower() for word, _ in tokens]
    labels = set[str]()
    if any(power != 1 for _, power in tokens) or REJECTION.search(" ".join(words)):
        return None
    for word, following in zip_longest(words, words[1:]):
        is_last = following in (None, "of")
        if CHANGES_THE_VALUE.fullmatch(word.lstrip("/")):
            return None
        if is_last and (CHANGES_IT_IF_LAST.fullmatch(word) or word.removesuffix("s") in SCALES):
            return None
        if FILLER.fullmatch(word) and not (is_last and word in ("a", "at")):  # at the end, these may be variables
            continue
        if not labels and not _is_word(word.lstrip("/"), may_be_variables):  # after one real word, the rest is prose
            return None
        labels.add(_stem(word))
    return frozenset(labels)


def _is_word(word: str, may_be_variables: bool) -> bool:
    """Tell a word from a product of variables such as `xy`. If `may_be_variables`, it needs 3 letters and a vowel."""
    if word in ("am", "pm", "bc", "up") or re.match(rf"[\u0400-\u1fff]|{CJK}", word):
        return True
    if len(word) < 2 or re.fullmatch("[abc]{2}|abc|[xyz]+", word):
        return False
    return not may_be_variables or (len(word) > 2 and bool(re.search("[aeiou]", word)))


def _stem(word: str) -> str:
    """Return a stem that a noun's singular and plural share. It need not be a word."""
    word = re.sub(r"wards?$", "", SYNONYMS.get(word, word))
    word = re.sub(r"(?<=..)(?:(?<!s)s|ed)$", "", word)
    return word if word.endswith("wise") else re.sub(r"(?<=..)(?:ie|y|e)$", "", word)
