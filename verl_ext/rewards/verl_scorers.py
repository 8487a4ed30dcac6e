"""Our scorers under the names by which reward files import verl's."""

import re
from collections.abc import Callable
from typing import Any

from verl_ext.rewards import builtin

_PACKAGE = "verl.utils.reward_score"


def default_compute_score(data_source: str, solution_str: str, ground_truth: str, *_: Any, **__: Any) -> Any:
    return builtin.scorer_for(data_source)(solution_str, str(ground_truth), False)


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    if method not in ("strict", "flexible"):
        raise ValueError(f"The method is 'strict' or 'flexible', not {method!r}.")
    if method == "strict":
        return builtin.gsm8k_answer(solution_str)
    found = re.findall(r"-?[0-9.,]+", solution_str[-300:])
    return next((own for own in reversed(found) if own != "."), found[0] if found else None)


def gsm8k_score(
    solution_str: str, ground_truth: str, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    answer = extract_solution(solution_str, method)
    return 0 if answer is None else score if answer == ground_truth else format_score


def _scoring(rule: builtin.Rule) -> Callable[[str, str], Any]:
    return lambda solution_str, ground_truth: rule(solution_str, ground_truth, False)


def last_boxed_only_string(string: str) -> str | None:
    inside = builtin.last_boxed(string)
    return None if inside is None else f"\\boxed{{{inside}}}"


def remove_boxed(s: str) -> str:
    return s.removeprefix("\\boxed{").removesuffix("}")


_BOXES = {"last_boxed_only_string": last_boxed_only_string, "remove_boxed": remove_boxed}
_MATH = {"compute_score": _scoring(builtin.math_boxed)} | _BOXES
MODULES: dict[str, dict[str, Any]] = {
    "verl": {},
    "verl.utils": {},
    _PACKAGE: dict.fromkeys(("default_compute_score", "_default_compute_score"), default_compute_score),
    f"{_PACKAGE}.gsm8k": {"compute_score": gsm8k_score, "extract_solution": extract_solution},
    f"{_PACKAGE}.math_dapo": {"compute_score": _scoring(builtin.math_dapo)} | _BOXES,
    f"{_PACKAGE}.math_reward": _MATH,
    f"{_PACKAGE}.math": _MATH,
}
ADVICE = f"Without verl, only default_compute_score, gsm8k, math_dapo and math_reward of {_PACKAGE} are supplied."
