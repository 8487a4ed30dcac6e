"""The built-in scorers, chosen by a row's data source. Each takes the response, the truth and `truncated`."""

import re
from collections.abc import Callable
from typing import Any

from verl_ext.core.errors import UserError
from verl_ext.core.votes import INVALID, vote_key
from verl_ext.rewards.answers.final_answer import final_answer, read_truth, readings
from verl_ext.rewards.answers.notation import LONGEST, plain
from verl_ext.rewards.answers.parts import sides
from verl_ext.rewards.answers.prose import closing_answer
from verl_ext.rewards.answers.quantities import read_quantity
from verl_ext.rewards.answers.truth import as_math

Rule = Callable[[str, str, bool], float | dict[str, Any]]
MATH_SOURCES = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
NOT_MATH = ("codecontests", "apps", "codeforces", "taco")
UNITS = (
    "square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits cents degrees cm "
    "gm pounds meters meals edges students childrentickets multiples"
)
DAPO_EDITS = [
    *[("an ", ""), ("a ", ""), (".$", "$"), ("\\$", ""), ("\\ ", ""), (" ", ""), ("mbox", "text")],
    *[(",\\text{and}", ","), ("\\text{and}", ","), ("\\text{m}", "")],
    *[(unit, "") for unit in UNITS.split()],
]
DAPO_NOISE = re.compile(r'\\text\{[s.]?\}(\^[23])?|\\mathrm\{th\}|\^\\circ|\^\{\\circ\}|\\;|,\\!|\{,\}|"|\\dots')
MATH_NOISE = re.compile(r"\\!|\\left|\\right|\^\{\\circ\}|\^\\circ|\\\$|\\%")


def scorer_for(source: str) -> Rule:
    if source in ("math_dapo", "math", "math_dapo_reasoning") or source.startswith("aime"):
        return math_dapo
    if source in MATH_SOURCES:
        return math_boxed
    if source in NOT_MATH or source.startswith("searchR1"):
        raise UserError(
            f"No built-in scorer applies to the data source '{source}', whose answers are not mathematics. "
            "Give your own in reward.custom_reward_function.path."
        )
    named: dict[str, Rule] = {"openai/gsm8k": gsm8k, "addition": addition}
    return named.get(source, forgiving)


def forgiving(response: str, truth: str, truncated: bool) -> dict[str, Any]:
    from verl_ext.rewards.answers.equivalence import is_right  # sympy is slow to import
    from verl_ext.rewards.answers.vote_keys import key_of

    expected = read_truth(truth)
    answer = final_answer(response, expected, truncated)
    if not answer or not (pred := plain(answer[:LONGEST])):
        return {"score": 0.0, "acc": False, "pred": INVALID}
    right = any(is_right(reading, expected) for reading in readings(answer, response))
    result, key = {"score": float(right), "acc": right, "pred": pred}, key_of(answer, expected, right)
    return result if vote_key(key) == vote_key(pred) else result | {"pred_key": key}


def addition(response: str, truth: str, truncated: bool) -> dict[str, Any]:
    """The last number counts, read whole. A sum that is left undone is not worked out."""
    answer = closing_answer(response.rstrip()[-LONGEST:], read_truth(truth))
    found = sides(as_math(answer))[-1] if answer else ""
    quantity = read_quantity(found)
    pred = quantity.value if quantity and quantity.scale == 1 else found
    right = not truncated and vote_key(pred) == vote_key(truth) and not re.search("/|frac", pred)
    return {"score": float(right), "acc": right, "pred": pred or INVALID}


def gsm8k(response: str, truth: str, truncated: bool) -> float:
    return float(gsm8k_answer(response) == truth)


def gsm8k_answer(response: str) -> str | None:
    answers = re.findall(r"#### (-?[0-9.,]+)", response[-300:])
    return answers[-1].replace(",", "") if answers else None


def math_dapo(response: str, truth: str, truncated: bool) -> dict[str, Any]:
    if answers := re.findall(r"(?i)answer\s*:\s*([^\n]+)", response[-300:]):
        pred: str | None = _dapo_form(answers[-1])
        right = pred == _dapo_form(truth)
    else:
        pred = last_boxed(response[-100:])
        right = pred == truth
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": INVALID if pred is None else pred}


def math_boxed(response: str, truth: str, truncated: bool) -> float:
    pred = last_boxed(response)
    if pred is None and (bare := re.findall(r"\\boxed ([^$]+)", response)):
        pred = bare[-1]
    return float(pred is not None and _math_form(pred) == _math_form(last_boxed(truth) or truth))


def last_boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:index]
    return None


def _brace_shorthand(text: str) -> str:
    return re.sub(r"sqrt([^{])", r"sqrt{\1}", re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", text))


def _dapo_form(text: str) -> str:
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


def _math_form(text: str) -> str:
    """The normalisation of the MATH benchmark (Hendrycks et al., 2021)."""
    text = re.sub(r"[td]frac", "frac", text.replace("\n", "").replace("\\\\", "\\"))
    text = MATH_NOISE.sub("", text).partition("\\text{ ")[0]
    text = re.sub(r"(^|[ {])\.", r"\g<1>0.", text)
    text = re.sub(r"^[^=]{0,2}=(?=[^=]*$)", "", text).replace(" ", "")
    text = _brace_shorthand(re.sub(r"frac([^{])\{", r"frac{\1}{", text))
    return re.sub(r"^(-?\d+)/(-?\d+)$", r"\\frac{\1}{\2}", "1/2" if text == "0.5" else text)
