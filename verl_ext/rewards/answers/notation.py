"""Rewrites the many ways to write an answer into one. It works on text alone, and on short text."""

import re
import unicodedata
from collections.abc import Callable

LONGEST = 1000
"""Characters that an answer may have. Anything longer is not read as mathematics."""
SEPARATOR = r"(?:,\\! ?|\{,\}|\\,|[, \u00a0\u2009\u202f])"
GROUPED = rf"[1-9]\d{{0,2}}(?:{SEPARATOR}\d{{3}})+(?!\d)"
"""A whole number with thousands separators."""
SCALES = {"%": r"\frac{1}{100}", "thousand": "10^{3}", "million": "10^{6}", "billion": "10^{9}", "trillion": "10^{12}"}
SCALE = re.compile("|".join(SCALES))
SCALE_WORD = rf"\\?%|(?:per ?cent(?:age)?|pct|{'|'.join(filter(str.isalpha, SCALES))})\b"
MEASURES = [
    *["mm|millimet(?:er|re)", "cm|centimet(?:er|re)", "m|met(?:er|re)", "km|kmh|kph|kilomet(?:er|re)"],
    *["in|inch|inche", "ft|foot|feet", "yd|yard", "mi|mph|mile", "ml|millilit(?:er|re)", "l|L|lit(?:er|re)"],
    *["mg|milligram", "g|gram", "kg|kilogram", "oz|ounce", "lb|pound", "am", "pm"],
    *["s|sec|second", "min|minute", "h|hr|hour", "day", "week", "month", "yr|year"],
]
"""Each entry holds the spellings of one unit."""

_CJK = r"[\u3040-\ud7af]"
_LETTERS = r"(?!(?:and|abc)\b)(?=[A-Za-z]*[aeiouAEIOU])[A-Za-z]{3,}+"
WORD = re.compile(
    rf"(?<![\\\w{{^+*/=])(?:{_LETTERS}(?![\^_+*=(])|(?:is|of|to|in|it|so|we|be|as|if|no)\b)|[\u0400-\u1fff]|{_CJK}"
)
"""A word of prose, as opposed to a command or a product of variables such as `ax`."""
_MEASURE = rf"(?:{'|'.join(MEASURES)})s?\b"
_NO_UNIT = rf"(?:and|or|not|plus|minus|squared|cubed|factorial|[abc]+|[xyz]+|{SCALE.pattern})\b"
_NOUN = rf"(?!{_NO_UNIT})(?:[^\W\d_](?:[^\W\d_]|['-]){{1,30}}|[ACFJKMNTVW]|\\Omega)"
_UNIT = rf"(?:{_MEASURE}|(?<=[ /]){_NOUN}\b|(?<= )\({_LETTERS}\)|{_CJK}++)(?: ?\^\{{?-?\d\}}?)?"
_AFTER_A_VALUE = r"(?:(?<=[\d})\]%])|(?<=\\pi)|(?<=illion))"
UNITS = re.compile(rf"{_AFTER_A_VALUE}(?: ?(?:/|\\cdot|\\mu)? ?{_UNIT}\.?)++(?= ?(?:$|,|or\b|and\b|\\approx))")

_AFTER_A_LETTER = r"$|[)\]]|[.:,;] |[-—] (?=\w\w)|\((?=\w\w)|(?=because|since|is (?:the|correct|right))"
CHOICE = re.compile(rf"[(\[]? ?([A-Ja-j]) ?(?:{_AFTER_A_LETTER})")
SECOND_CHOICE = re.compile(r"(?:^|\bor|\band|[,/]) ?(?:maybe |option )?\(?[A-J](?:[).,]|$| or| and)")

SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "⁄": "/", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "π": r"\pi "}
    | {"∞": r"\infty ", "∪": r"\cup ", "±": r"\pm ", "≈": r"\approx ", "∅": r"\emptyset "}
)
FONT = r"\\(?:(?:text|math)(?:bf|it|rm|sf|tt|normal)?|mbox|boldsymbol)\s*\{([^{}]*)\}"
MARKUP = [
    (FONT, r" \1 "),
    (FONT, r" \1 "),  # one font inside another
    (r"(?<=[\w)])\*\*(?=[\d(-])", "^"),  # 2**3 is a power, not bold type
    (r"\*\*|__|`|[\"“”]|\\?\$|(?<!\\)\\[()\[\]]|\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|&(?==)", ""),
    (r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-z])|\\(?:text)?color\{\w+\}", ""),
    (r"[\u2600-\u27bf\ufe0f\U0001f000-\U0001faff]", ""),  # emoji
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))", ""),  # 1{,}000
    (r"(?<!\\)\\[ ,;:!]|\\q?quad|~", " "),
    (r"\s+", " "),
    (r"^[ *_:]+|[ *_.,;:。]+$", ""),
]
NOTATION: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"\\\\(?=[a-z]{2})(?!.*(?:matrix|array|aligned))", r"\\"),  # escaped twice
    (r"[€£¥₹]|\^ ?\{? ?\\circ ?\}?|\^?°|\\degree", " "),  # currency and degrees
    (r"\\%|(?<![a-z])(?:per ?cent(?:age)?|pct)\b", "%"),
    (r"(?i)^ ?(?:about|approximately|roughly|exactly|\\approx|=) ?", ""),
    (r"\{,\}", ","),
    (r"\\varnothing", r"\\emptyset"),
    (r"(?<=\d)(?:\^\{ ?)?(?:st|nd|rd|th)\b(?: ?\})?", ""),  # 3rd
    (r"(?:√|\\?sqrt) ?\(((?:[^()]|\([^()]*\))*)\)|√ ?([\d.]+|[a-z])", r"\\sqrt{\1\2}"),
    (r"(?<![\\A-Za-z{])(?=(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp)(?: ?[(^_]| [a-z\\\d]\b))", r"\\"),
    (r"(?<![\\A-Za-z])(?:pi\b|(inf)(?:inity)?\b)", lambda found: r"\infty" if found[1] else r"\pi"),
    (r"(?<=\d) ?[xX] ?(?=10\^)", r"\\times "),  # 2 x 10^3
    (r"\^ ?([-+]\d+)", r"^{\1}"),  # 10^-3
    # Scientific notation, but not Euler's number as in 2e+1+x
    (r"(?<![\d.])(\d+\.?\d*)(?:e(?![-+]\d[^\d ,)\]]|[-+]\d ?[-+])|E)\+?(-?\d+)", r"(\1\\cdot 10^{\2})"),
    (r"(?<![\d./^])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # 2 1/2
    (
        r"(\d*\.(\d*))\\overline\{(\d+)\}",  # a repeating decimal
        lambda m: rf"(0{m[1]}0+\frac{{{m[3]}}}{{{'9' * len(m[3])}{'0' * len(m[2])}}})",
    ),
    # Thousands separators, but not the comma of (1,200)
    (rf"(?<![\d.,(\[{{])({GROUPED})(?!,\d|[)\]])", lambda found: re.sub(r"\D", "", found[1])),
    (r" +", " "),
]


def plain(text: str) -> str:
    """Without Markdown, math delimiters, fonts, spacing and the closing full stop."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", r"^{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)  # or 1½ would become 11/2
    text = unicodedata.normalize("NFKC", text).translate(SYMBOLS)
    for pattern, replacement in MARKUP:
        text = re.sub(pattern, replacement, text)
    return text


def latex(text: str) -> str:
    """Plain text in the notation that the parser reads, apart from units and scales."""
    for pattern, replacement in NOTATION:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def without_units(text: str) -> str:
    return UNITS.sub("", text)


def measures(text: str) -> set[str]:
    """The known units that the text names."""
    units = " ".join(UNITS.findall(text))
    return {measure for measure in MEASURES if re.search(rf"\b(?:{measure})s?\b", units)}


def is_formula(text: str) -> bool:
    """Whether it is mathematics, perhaps with units, rather than prose."""
    text = SCALE.sub("", without_units(latex(plain(text[:LONGEST]))))
    return bool(text) and not WORD.search(text)


def is_words(text: str) -> bool:
    """Whether only its spelling matters: prose, a date, or letters other than the usual names of variables."""
    letters = r"(?!(?:[abc]+|[xyz]+|[bcdf-hj-np-tv-x]{2,3}|pi)$)[^\W\d_]{2,}"
    date = r"\d{4}-\d\d-\d\d|\d\d? (?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
    return not is_formula(text) or bool(re.fullmatch(f"{letters}|{date}", plain(text)))


def count_parts(text: str) -> int:
    """2 for `1, 2`, `(1, 2)` and `1 ± 2`; 1 for `1,200`."""
    return 1 + len(re.findall(r"[,;]|\\pm|\b(?:and|or)\b", latex(plain(text[:LONGEST]))))


def choice(text: str) -> str | None:
    """The letter of a multiple-choice answer such as `B`, `(b)`, `Option B` or `B. Paris`, unless a second follows."""
    text = re.sub(r"(?i)^(?:option|choice) ", "", plain(text))
    found = CHOICE.match(text)
    return found[1].upper() if found and not SECOND_CHOICE.search(text[found.end() :]) else None
