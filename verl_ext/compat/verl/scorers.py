"""verl's rules for scoring its data sources, which compare normalised text. They give the results that verl gives.

Its quirks are kept on purpose, such as reading only a response's last 300 characters, and the odd entries of `UNITS`.
"""

import re
from collections.abc import Callable
from typing import Any

from verl_ext.core.votes import INVALID

ScoringRule = Callable[[str, str, bool], float | dict[str, Any]]
"""Takes the response, the ground truth, and whether the response was cut off at the length limit."""

CODE_SOURCES = ("codecontests", "apps", "codeforces", "taco")
CODE_CASES = 10
"""For those sources, the score is the share of this many first cases that pass."""
UNITS = (
    "square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits cents degrees cm "
    "gm pounds meters meals edges students childrentickets multiples"
)
DAPO_EDITS = [
    *[("an ", ""), ("a ", ""), (".$", "$"), ("\\$", ""), ("\\ ", ""), (" ", ""), ("mbox", "text")],
    *[(",\\text{and}", ","), ("\\text{and}", ","), ("\\text{m}", "")],
    *[(unit, "") for unit in UNITS.split()],
]
"""The replacements that `math_dapo` makes, in order."""
# What each normalisation deletes: spacing, degree signs and the like.
DAPO_NOISE = re.compile(r'\\text\{[s.]?\}(\^[23])?|\\mathrm\{th\}|\^\\circ|\^\{\\circ\}|\\;|,\\!|\{,\}|"|\\dots')
MATH_NOISE = re.compile(r"\\!|\\left|\\right|\^\{\\circ\}|\^\\circ|\\\$|\\%")


def gsm8k(response: str, truth: str, truncated: bool) -> float:
    """Compare the last number after `#### ` with the truth, as text."""
    return float(gsm8k_answer(response) == truth)


def gsm8k_answer(response: str) -> str | None:
    answers = re.findall(r"#### (-?[0-9.,]+)", response[-300:])
    return answers[-1].replace(",", "") if answers else None


def math_dapo(response: str, truth: str, truncated: bool) -> dict[str, Any]:
    """Score 1 or -1 by the last `Answer:` line or, without one, by the last box."""
    if answers := re.findall(r"(?i)answer\s*:\s*([^\n]+)", response[-300:]):
        pred: str | None = dapo_form(answers[-1])
        right = pred == dapo_form(truth)
    else:
        pred = last_boxed(response[-100:])
        right = pred == truth
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": INVALID if pred is None else pred}


def math_boxed(response: str, truth: str, truncated: bool) -> float:
    """Compare the last box with the truth, both normalised as in the MATH benchmark."""
    pred = last_boxed(response)
    if pred is None and (bare := re.findall(r"\\boxed ([^$]+)", response)):
        pred = bare[-1]
    return float(pred is not None and math_form(pred) == math_form(last_boxed(truth) or truth))


def last_boxed(text: str) -> str | None:
    r"""Return what stands inside the last `\boxed{...}`, or None if there is none or it is not closed."""
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if found else ""):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if depth == 0:
            return rest[:index]
    return None


def _brace_shorthand(text: str) -> str:
    """Write `sqrt2` as `sqrt{2}`, and `frac12` as `frac{1}{2}`."""
    return re.sub(r"sqrt([^{])", r"sqrt{\1}", re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", text))


def dapo_form(text: str) -> str:
    """The normalisation of verl's `math_dapo`."""
    text = text.rpartition("=")[2]
    for old, new in DAPO_EDITS:
        text = text.replace(old, new)
    text = DAPO_NOISE.sub("", text)
    if span := re.search(r"\$(.*?)\$", text):
        text = span[1]
    for command in ("text", "textbf", "overline"):
        text = re.sub(rf"\\{command}\{{(.*?)\}}", r"\1", text)
    text = _brace_shorthand(re.sub(r"\\boxed\{(.*)\}", r"\1", text)).replace("$", "")
    return (text.replace(",", "") if text.replace(",", "").isdigit() else text).strip()


def math_form(text: str) -> str:
    """The normalisation of the MATH benchmark (Hendrycks et al., 2021)."""
    text = re.sub(r"[td]frac", "frac", text.replace("\n", "").replace("\\\\", "\\"))
    text = MATH_NOISE.sub("", text).partition("\\text{ ")[0]  # the rest is a unit
    text = re.sub(r"(^|[ {])\.", r"\g<1>0.", text)  # .5 -> 0.5
    text = re.sub(r"^[^=]{0,2}=(?=[^=]*$)", "", text).replace(" ", "")  # x = 5 -> 5
    text = _brace_shorthand(re.sub(r"frac([^{])\{", r"frac{\1}{", text))  # frac1{2} -> frac{1}{2}
    return re.sub(r"^(-?\d+)/(-?\d+)$", r"\\frac{\1}{\2}", "1/2" if text == "0.5" else text)  # 1/2 -> \frac{1}{2}
