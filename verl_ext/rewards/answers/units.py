"""The units that the scorer knows, each by several spellings. It never converts one unit into another."""

from collections.abc import Iterator
from itertools import product

_PREFIXES = {"n": "nano", "μ": "micro", "m": "milli", "c": "centi", "d": "deci", "k": "kilo", "M": "mega", "G": "giga"}
_PREFIXES |= {"T": "tera", "": ""}
_METRIC = {
    "length": {"m": "meter metre"},
    "mass": {"g": "gram gramme"},
    "time": {"s": "second"},
    "volume": {"L": "liter litre"},
    "data": {"B": "byte", "b": "bit"},
    "other": {
        "N": "newton",
        "J": "joule",
        "W": "watt",
        "V": "volt",
        "A": "ampere amp",
        "Ω": "ohm",
        "Hz": "hertz",
        "Pa": "pascal",
        "mol": "mole",
        "eV": "electronvolt",
        "Wh": "watt-hour",
        "cal": "calorie",
        "bps": "",
        "M": "molar",
        "C": "coulomb",
        "F": "farad",
        "T": "tesla",
    },
}
"""By dimension, the units that take a metric prefix: each symbol, with its names."""
_NAMED = {
    "length": "in inch inches|ft foot feet|yd yard|mi mile|km kms|cm cms",
    "mass": "oz ounce|lb lbs|pound|ton tonne|kg kgs kilo|g gm",
    "time": "s sec secs|min mins minute|h hr hrs hour|day|week wk|month|year yr yrs|decade|century centuries",
    "volume": "L l|mL ml|gallon gal|quart qt|pint|cup|tbsp tablespoon|tsp teaspoon|cc",
    "data": "kB KB|KiB kibibyte|MiB mebibyte|GiB gibibyte|TiB tebibyte",
    "angle": "° degree deg|rad radian|'|''",
    "money": r"\$ dollar usd buck|¢ cent|€ euro eur|£ gbp|¥|yen jpy|yuan cny rmb|₹ rupee inr rs|pence penny pennies",
    "other": "°C celsius centigrade|°F fahrenheit|K kelvin|atm atmosphere|psi|rpm|dB decibel|acre|ha hectare|ppm|mmHg",
}
"""By dimension, the other units and further spellings. "|" separates the units, and each begins with its symbol."""


def _table() -> Iterator[tuple[str, list[str]]]:
    """Yield each unit's dimension and its spellings, of which the first is its symbol."""
    for dimension, units in _METRIC.items():
        for (symbol, names), (letter, prefix) in product(units.items(), _PREFIXES.items()):
            yield dimension, [letter + symbol, *(prefix + name for name in names.split())]
    for dimension, entries in _NAMED.items():
        for entry in entries.split("|"):
            yield dimension, entry.split()


DIMENSIONS = {spellings[0]: dimension for dimension, spellings in _table()}
_VARIABLES = ("b", "cb", "db", "mb", "nb")
"""`b` is the symbol of a bit. In "3b" or "2mb" these are more often algebra, not units."""
_SPELLINGS = {name: spellings[0] for _, spellings in _table() for name in spellings if name not in _VARIABLES}
ABBREVIATIONS = {"mph": "mi/h", "kph": "km/h", "kmh": "km/h", "kmph": "km/h", "mpg": "mi/gal", "sqft": "ft^2"}
_AMBIGUOUS = {"pound": "lb £", "°": "°C °F", "C": "°C", "F": "°F", "¥": "yen yuan", "'": "ft min", "''": "in s"}
"""For a symbol with several meanings, the symbols that it may stand for."""

Unit = frozenset[tuple[str, int]]
"""A unit as pairs of a symbol and its power. `km/h` is {("km", 1), ("h", -1)}."""


def symbol_of(word: str) -> str | None:
    """Return the symbol of the unit that a word names, or None. Case matters in symbols (mm, Mm), but not in names."""
    if word in _SPELLINGS:
        return _SPELLINGS[word]
    name = word.lower()
    if len(word) < 3:  # a symbol, of which only a few are commonly written in the wrong case
        return _SPELLINGS[name] if word in ("Kg", "KG", "Km", "KM", "CM", "Rs") else None
    if name not in _SPELLINGS and len(name) > 3:  # a plural, such as "meters"
        name = name.removesuffix("s")
    return _SPELLINGS.get(name)


def same_unit(left: Unit, right: Unit) -> bool:
    """Return whether two units may be the same. An ambiguous symbol, such as "pound", matches each of its meanings."""

    def covers(unit: Unit, other: Unit) -> bool:
        """Whether each of the unit's symbols has a match, to the same power, in the other."""
        return all(
            any(power == other_power and _may_be(symbol, other_symbol) for other_symbol, other_power in other)
            for symbol, power in unit
        )

    return covers(left, right) and covers(right, left)


def _may_be(left: str, right: str) -> bool:
    return left == right or right in _AMBIGUOUS.get(left, "").split() or left in _AMBIGUOUS.get(right, "").split()
