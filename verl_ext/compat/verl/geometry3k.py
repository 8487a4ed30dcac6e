"""verl's rule for `hiyouga/geometry3k`: 0.9 for a right boxed answer, and 0.1 for thinking before it.

verl compares answers with the package mathruler, which hands the response to Python's `eval`. Here a formula is read
by a small parser instead. The quirks are kept: an integer must be written as one, a fraction in the truth's terms, and
a fraction's bar groups nothing, so that the fraction of 1+2 over 3 is read as 1+2/3.
"""

import re
from typing import Any

from verl_ext.compat.verl.scorers import last_boxed, math_form

_UNITS = "degree|cm|centimeter|meter|mile|second|minute|hour|day|week|month|year|foot|feet|inch|yard"
_WORDS = {" or ": " , ", " and ": " , ", "million": "*10^6", "billion": "*10^9", "trillion": "*10^12"}
_SYMBOLS = {"√": "sqrt", "π": "pi", "∞": "inf", "∪": "U", "·": "*", "×": "*"}
_COMMANDS = {"pi": "π", "infty": "∞", "cup": "∪", "cdot": "·", "times": "×", "circ": "∘", "angle": "∠"}
_COMMANDS |= {"approx": "≈", "pm": "±", "div": "÷", "leq": "≤", "geq": "≥", "le": "≤", "ge": "≥"}
_COMMANDS |= {name: name for name in ("sin", "cos", "tan", "arcsin", "arccos", "arctan", "log", "ln", "exp")}
_COMMANDS |= dict.fromkeys((",", ";", ":", " ", "quad", "qquad"), " ")
_COMMANDS |= dict.fromkeys(("text", "textbf", "textrm", "mathrm", "mathbf", "mathit", "operatorname", "boxed"), "")
_COMMANDS |= dict.fromkeys(("left", "right", "overline", "displaystyle", "triangle", "degree", "!", "{", "}"), "")
_LATEX_TOKEN = re.compile(r"\\[A-Za-z]+\s*|\\.|.", re.DOTALL)
_FORMULA_TOKEN = re.compile(r"\d+\.?\d*|\.\d+|sqrt|pi|ln|.")
_FRACTION = re.compile(r"-?\d+.?/0*[1-9]\d*.?")
_MAX_FORMULA_CHARS = 400
_MAX_POWERS = 4
"""With more, a power of powers could keep sympy busy for hours."""


def geometry3k(response: str, truth: str, truncated: bool) -> float:
    return compute_score(response, truth)


def compute_score(predict_str: str, ground_truth: str, use_boxed: bool = True, format_score: float = 0.1) -> float:
    accuracy = acc_reward(predict_str, ground_truth, use_boxed)
    return (1.0 - format_score) * accuracy + format_score * format_reward(predict_str)


def format_reward(predict_str: str) -> float:
    """Give 1 if the response opens with a `<think>` block, and has a box after that."""
    after_box = predict_str.partition("</think>")[2].partition("\\boxed{")[2]
    return float(predict_str.startswith("<think>") and "}" in after_box)


def acc_reward(predict_str: str, ground_truth: str, use_boxed: bool = True) -> float:
    answer = last_boxed(predict_str) if use_boxed else predict_str
    return float(answer is not None and _is_right(answer.strip(), ground_truth))


def _is_right(answer: str, truth: str) -> bool:
    if _latex_form(answer) == _latex_form(truth):
        return True
    answer, truth = _plain_form(answer), _plain_form(truth)
    if answer == truth:
        return True
    given, expected = _items(answer), _items(truth)
    if len(given) != len(expected) or (len(expected) > 1 and (answer[0], answer[-1]) != (truth[0], truth[-1])):
        return False
    return bool(given) and all(map(_are_equal, given, expected))


def _unwrapped(text: str) -> str:
    return whole[1] if (whole := re.fullmatch(r"\\text\{(.+)\}", text)) else text


def _latex_form(text: str) -> str:
    text = re.sub(r"\\?%", "", _unwrapped(text.strip()).strip())
    return math_form(text.replace("\\sqrt ", "\\sqrt{}"))  # mathruler takes that space for the root's argument


def _plain_form(text: str) -> str:
    """Write an answer without LaTeX, units or spaces, as `2sqrt(3)/5`."""
    text = re.sub(r"\\?[%$]", "", _unwrapped(text))
    for word, meaning in _WORDS.items():
        text = text.replace(word, meaning)
    text = re.sub(rf"(?:{_UNITS})(?:es)?s? *(?:\^\d+)?|\^ *\\circ", "", text)
    text = re.sub(r",\\! *", "", text[1:-1] if text.startswith("{") and text.endswith("}") else text)
    if "\\" in text and len(text) <= _MAX_FORMULA_CHARS:
        text = _read_latex(_LATEX_TOKEN.findall(text)[::-1]).translate(str.maketrans(_SYMBOLS))
    text = re.sub(r"(\d) +(\d)", r"\1+\2", re.sub("- *", "-", text.strip()))  # 7 3/4 is 7+3/4
    text = re.sub("[ {}]", "", text).lower()
    return text if (whole := _integer(text)) is None else str(whole)


def _read_latex(tokens: list[str], is_group: bool = False) -> str:
    """Take tokens off the end of the list, up to the close of the group or else all, and return their text."""

    def argument() -> str:
        while tokens and tokens[-1].isspace():
            tokens.pop()
        return next_item() if tokens else ""

    def next_item() -> str:
        token = tokens.pop()
        if not token.startswith("\\"):
            return _read_latex(tokens, is_group=True) if token == "{" else token.replace("~", " ")
        name = token[1:].strip() or " "
        if name in ("frac", "dfrac", "tfrac"):
            return f" {argument()}/{argument()}"
        if name == "sqrt":
            while tokens and tokens[-1] == "[" and "]" in tokens:  # the index of a root is dropped
                while tokens.pop() != "]":
                    pass
            return f"√({argument()})"
        return _COMMANDS.get(name, token)

    text = ""
    while tokens and not (is_group and tokens[-1] == "}"):
        text += next_item()
    del tokens[-1:]
    return text


def _without_thousands(text: str) -> str:
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)


def _integer(text: str) -> int | None:
    """Return the whole number that a text such as `1,000` or `7.0` stands for, or None."""
    try:
        number = float(_without_thousands(text))
        return round(number) if abs(number - round(number)) <= 1e-7 else None
    except (ValueError, OverflowError):
        return None


def _items(text: str) -> list[str]:
    """Return the items of a tuple or an interval. Any other text is its only item."""
    text = _without_thousands(text)
    inside = re.fullmatch(r"[()\[\]]([^()\[\]]+)[()\[\]]", text)
    return inside[1].split(",") if inside else [text] * bool(text)


def _are_equal(answer: str, truth: str) -> bool:
    if _FRACTION.fullmatch(answer) and _FRACTION.fullmatch(truth):
        return answer == truth
    if (_integer(answer) is None) != (_integer(truth) is None):
        return False
    both = f"({truth})-({answer})"
    letters = set(filter(str.isalpha, both.replace("sqrt", "").replace("frac", "")))
    has_hard_power = re.search(r"\^(?:\(|\d\d|\d+\^)", both) or both.count("^") > _MAX_POWERS
    if len(letters) > 2 or has_hard_power or len(both) > _MAX_FORMULA_CHARS:
        return False
    import sympy  # slow to import

    try:
        return bool(sympy.simplify(_Formula(truth).whole() - _Formula(answer).whole()) == 0)
    except (ValueError, TypeError, RecursionError):
        return False


class _Formula:
    """Reads sums, products, powers and roots into sympy. A product needs no sign. Anything else is a `ValueError`."""

    def __init__(self, text: str) -> None:
        self._tokens = ["", *reversed(_FORMULA_TOKEN.findall(text))]  # the next is the last, and "" is the end

    def whole(self) -> Any:
        value = self._sum()
        self._expect("")
        return value

    def _takes(self, token: str) -> bool:
        if is_next := self._tokens[-1] == token:
            self._tokens.pop()
        return is_next

    def _expect(self, token: str) -> None:
        if not self._takes(token):
            raise ValueError(f"'{token}' is missing")

    def _sum(self) -> Any:
        value = self._product()
        while self._tokens[-1] in ("+", "-"):
            value += self._product()  # which reads the sign
        return value

    def _product(self) -> Any:
        value = self._power()
        while self._tokens[-1] not in ("", "+", "-", ")"):
            if self._takes("/"):
                value /= self._power()
            else:
                self._takes("*")
                value *= self._power()
        return value

    def _power(self) -> Any:
        if self._takes("-"):
            return -self._power()
        if self._takes("+"):
            return self._power()
        base = self._atom()
        return base ** self._power() if self._takes("^") else base

    def _atom(self) -> Any:
        import sympy

        token = self._tokens.pop()
        if token in ("sqrt", "ln") and self._tokens[-1] == "(":
            return (sympy.sqrt if token == "sqrt" else sympy.log)(self._atom())
        if token == "(":
            value = self._sum()
            self._expect(")")
            return value
        if re.fullmatch(r"[\d.]*\d[\d.]*", token):
            return sympy.Float(token) if "." in token else sympy.Integer(token)
        if token == "pi" or (token.isalpha() and len(token) == 1):
            return sympy.pi if token == "pi" else sympy.Symbol(token)
        raise ValueError(f"'{token}' is no number")
