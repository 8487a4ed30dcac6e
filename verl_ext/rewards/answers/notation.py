"""Normalises the many ways to write a short answer, without losing any of its content.

`plain` removes formatting. `to_latex` then rewrites what is left in the notation that the parser reads.
"""

import re
import unicodedata
from collections.abc import Callable

MAX_ANSWER_CHARS = 1000
"""The most characters that an answer may have. A longer text is not read as mathematics."""
_THOUSANDS_SEPARATOR = r"(?:,\\! ?|\{,\}|\\,|[, \u00a0\u2009\u202f])"
GROUPED = rf"[1-9]\d{{0,2}}(?:{_THOUSANDS_SEPARATOR}\d{{3}})+(?!\d)"
"""A whole number with thousands separators."""
MINUS = "−–‐‑‒﹣－➖"
SUPERSCRIPT, SUBSCRIPT = "[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿˣ]+", "[₀-₉]+"
CJK = r"[\u3040-\ud7af]"
# Three or more letters with a vowel among them
_LETTERS = r"(?!(?:and|abc)\b)(?=[A-Za-z]*[aeiouAEIOU])[A-Za-z]{3,}+"
WORD = re.compile(
    rf"(?<![\\\w{{^+*/=])(?:{_LETTERS}(?![\^_+*=(])|(?:is|of|to|in|it|so|we|be|as|if|no)\b)|[\u0400-\u1fff]|{CJK}"
)
"""A word of prose, as opposed to a command or a product of variables such as `ax`."""

Rewrites = list[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Pairs of a pattern and its replacement, which are applied in order."""

SYMBOLS = str.maketrans(
    dict.fromkeys(MINUS, "-")
    | {"⁄": "/", "∕": "/", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "π": r"\pi ", "∶": ":"}
    | {"∞": r"\infty ", "∪": r"\cup ", "∩": r"\cap ", "∈": r"\in ", "∅": r"\emptyset ", "♯": "#", "’": "'", "′": "'"}
    | {"±": r"\pm ", "∓": r"\mp ", "≈": r"\approx ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "✖": r"\times "}
)
FONT = r"\\(?:(?:text|math)(?:bf|it|rm|sf|tt|normal)?|mbox|boldsymbol|underline|emph|ce)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
r"""A font command such as `\text{cm}`. Its group is the content."""
MARKUP: Rewrites = [
    (FONT, r" \1 "),
    (FONT, r" \1 "),  # again, for one font inside another
    (r"(?<=[\w)])\*\*(?=[\d(-])", "^"),  # 2**3 is a power, not bold type
    (r"^ ?'([^']+)'\.?$", r"\1"),  # 'Paris' -> Paris
    (r'^([^"]*\d)"(?=[^"]*$)', r"\1''"),  # inches or seconds, not a quotation
    # Markdown, quotation marks, math delimiters, and equation environments with their alignment marks
    (r"\*\*|__|`|[\"“”]|(?<!\\)\\[()\[\]]|\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|&(?==)", ""),
    (r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-z])|\\(?:text)?color\{\w+\}", ""),  # size, colour
    (r"[\u2600-\u266c\u2670-\u27bf\ufe0f\u200b\U0001f000-\U0001faff]", ""),  # emoji
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))", ""),  # 1{,}000
    (r"(?<!\\)\\[ ,;:!]|\\q?quad|~", " "),  # LaTeX's spaces
    (r"\s+", " "),
    (r"(?:\{ ?\})?\^ ?(?:\{ ?(?:\\circ|°) ?\}|\\circ|°)|\\(?:text)?degree", "°"),  # ^\circ -> °
    (r"(\.\d{1,40}|,) ?\.\.\.", r"\1\\ldots"),  # 0.33... -> 0.33\ldots
    # Emphasis and punctuation at either end
    (r"^[ *_:]+|(?:(?<=[^\W\d_]\*)|(?<!\*))[ _.,;:。]+$", ""),
]
NOTATION: Rewrites = [
    (r"\\\\(?=[a-z]{2})(?!.*(?:matrix|array|aligned))", r"\\"),  # a command that was escaped twice
    (r"\\%|(?<![a-z])(?:per ?cent(?:age(?! point))?|pct)\b", "%"),
    (r"\\permil\w*|\bper ?mille?\b", "‰"),
    # x = about 5 -> x =5
    (r"(?i)(?:^|(?<==)) ?(?:about|approx(?:imately|\.)|around|roughly|exactly|^\\approx|^\\sim\b|^=) ?", ""),
    (r"\{([,:])\}", r"\1"),  # 3{,}14 -> 3,14
    (r"\+/-", r"\\pm "),
    (r"<=|\\leq(?:slant)?", r"\\le "),
    (r">=|\\geq(?:slant)?", r"\\ge "),
    (r"(?<= )!=|\\neq|\\not ?=", r"\\ne "),
    (r"\(? ?(?:\\[pb]?|\b)mod(?:ulo)? ?\{?(\d+)\}?\)?$", r"\\pmod{\1}"),  # (mod 7) -> \pmod{7}
    (r"\\varnothing", r"\\emptyset"),
    (r"\\mu ?(?=[A-Za-z]{1,3}\b)", "μ"),
    (r"(?:\b([kMm]) ?)?\\Omega", r"\1Ω"),
    (r"\\langle ?|⟨", "("),
    (r"\\rangle|⟩", ")"),
    (r"(?<=\d) ?(?:\^\{? ?)?(?:st|nd|rd|th)\b(?: ?\}(?<!\w\}\}))?", ""),  # 3rd is 3
    (r"(?:√|\\?sqrt) ?\(((?:[^()]|\([^()]*\))*)\)|√ ?([\d.]+|[a-z])", r"\\sqrt{\1\2}"),  # sqrt(3), √3 -> \sqrt{3}
    # sin(x) -> \sin(x)
    (r"(?<![\\A-Za-z{])(?=(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp)(?: ?[(^_]| [a-z\\\d]\b))", r"\\"),
    # \sin 30° -> \sin(30\pi/180)
    (r"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\{?\d\}?)?) ?(?:([\d.]+)°|[({]([\d.]+)°[)}])", r"\1(\2\3\\pi/180)"),
    (r"(?<![\\A-Za-z])(?:pi\b|(inf)(?:inity)?\b)", lambda found: r"\infty" if found[1] else r"\pi"),
    (r"(?<=\d)(?: ?[xX] ?(?=10\^)| x (?=\d))", r"\\times "),  # 2 x 10^3
    (r"\^ ?([-+]\d+)", r"^{\1}"),  # 10^-3
    # Scientific notation, but not Euler's number as in 2e+1+x
    (r"(?<![\w.])(\d+\.?\d*)(?:e(?![-+]\d[^\d ,)\]]|[-+]\d ?[-+])|E)\+?(-?\d+)(?!\w)", r"(\1\\cdot 10^{\2})"),
    (r"(?<![\d./^])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # 2 1/2
    # Repeating decimals are first brought to the form 0.1\overline{6}: from 0.1(6) and 0.1\bar{6},
    (r"(\.\d*)(?:\((\d+)\)|\\bar\{(\d+)\})", r"\1\\overline{\2\3}"),
    # from 0.1\dot{6},
    (r"(\.\d*)\\dot\{(\d)\}(?:(\d*)\\dot\{(\d)\})?", r"\1\\overline{\2\3\4}"),
    # from digits that each carry a combining overline,
    (r"(\.\d{0,9}?)((?:\d\u0305)+)", lambda found: found[1] + r"\overline{" + found[2][::2] + "}"),
    # and from 0.1666\ldots and "0.6 repeating".
    (r"(\.\d{0,6}?)(?:(\d)\2{2,}|(\d{2,6}?)\3+)(?:\\[lc]?dots| repeating| recurring)", r"\1\\overline{\2\3}"),
    (r"\.(\d) (?:repeating|recurring)", r".\\overline{\1}"),
    (r"(\.\d+)\\[lc]?dots", r"\1"),  # 3.14159\ldots has no period, so it is an ordinary decimal
    # Then the period becomes a fraction: 0.1\overline{6} = 0.1 + 6/90. The added zeros complete ".5" and "0.".
    (
        r"(?<!\d)(\d*\.(\d*))\\overline\{(\d+)\}",
        lambda m: rf"(0{m[1]}0+\frac{{{m[3]}}}{{{'9' * len(m[3])}{'0' * len(m[2])}}})",
    ),
    # Thousands separators, but not the comma of (1,200)
    (rf"(?<![\d.,(\[{{])({GROUPED})(?!,\d|[)\]])", lambda found: re.sub(r"\D", "", found[1])),
    (r" +", " "),
]


def apply_rewrites(text: str, rewrites: Rewrites) -> str:
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def plain(text: str) -> str:
    r"""Remove Markdown, math delimiters, fonts, spacing and a closing full stop. Money keeps its `\$`."""
    text = re.sub(SUPERSCRIPT, r"^{\g<0>}", text)
    text = re.sub(SUBSCRIPT, r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)  # without the space, 1½ would become 11/2
    text = unicodedata.normalize("NFKC", text.replace("º", "°")).translate(SYMBOLS)
    text = apply_rewrites(_without_delimiters(text), MARKUP)
    # A closing star is Markdown emphasis, except in a name such as A*.
    return text if re.fullmatch(r"[A-Z]\*", text) else text.rstrip(" *_.,;:。")


def _without_delimiters(text: str) -> str:
    """Remove the dollar signs that enclose mathematics, and escape those that mean money.

    They mean money if one is unpaired, or if each stands before an amount.
    """
    signs = len(re.findall(r"(?<!\\)\$", text))
    # A lone sign may also be set apart from its amount, or follow it: "$ 5", "5$".
    money = r"(?<!\\)\$(?=-?\.?\d)" if signs > 1 else r"(?<!\\)\$(?= ?-?\.?\d)|(?<=\d) ?\$"
    if signs % 2 == 1 or len(re.findall(money, text)) == signs:
        text = re.sub(money, r"\\$", text)
    return re.sub(r"(?<!\\)\$", "", text)


def to_latex(text: str) -> str:
    """Rewrite text without markup in the notation that the parser reads. Units and scales are left as they are."""
    return apply_rewrites(text, NOTATION)


def without_spaces(text: str) -> str:
    """Remove the spaces that mean nothing. Those in `1 2`, `1, 200` and `m s` stay, since they change the meaning."""
    return re.sub(r"(?<![\d,A-Za-z]) |(?<=[A-Za-z]) (?![A-Za-z])|(?<=\d) (?!\d)|(?<=,) (?!\d{3})", "", text)
