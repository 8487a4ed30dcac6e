"""Stand-ins for `verl.utils.reward_score`, which users' reward files import."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from verl_ext.compat.verl import scorers
from verl_ext.compat.verl.names import verl_stand_ins
from verl_ext.compat.verl.scorers import ScoringRule

_PACKAGE = "verl.utils.reward_score"
_ADVICE = f"Without verl, only default_compute_score, gsm8k, math_dapo and math_reward of {_PACKAGE} are supplied."


def reward_score_stand_ins(scorer_for: Callable[[str], ScoringRule]) -> AbstractContextManager[None]:
    """Make the package importable within the block. `default_compute_score` gets its rule from `scorer_for`."""

    def default_compute_score(data_source: str, solution_str: str, ground_truth: str, *_: Any, **__: Any) -> Any:
        return _as_compute_score(scorer_for(data_source))(solution_str, str(ground_truth))

    boxes = {"last_boxed_only_string": last_boxed_only_string, "remove_boxed": remove_boxed}
    modules: dict[str, dict[str, Any]] = {
        "verl": {},
        "verl.utils": {},
        _PACKAGE: {"default_compute_score": default_compute_score},
        f"{_PACKAGE}.gsm8k": {"compute_score": gsm8k_score, "extract_solution": extract_solution},
        f"{_PACKAGE}.math_dapo": {"compute_score": _as_compute_score(scorers.math_dapo)} | boxes,
        f"{_PACKAGE}.math_reward": {"compute_score": _as_compute_score(scorers.math_boxed)} | boxes,
    }
    return verl_stand_ins(modules, _ADVICE)


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    """verl's GSM8K extraction: the number after `#### ` if strict, and the last number anywhere if flexible."""
    if method not in ("strict", "flexible"):
        raise ValueError(f"The method is 'strict' or 'flexible', not {method!r}.")
    if method == "strict":
        return scorers.gsm8k_answer(solution_str)
    found = re.findall(r"-?[0-9.,]+", solution_str[-300:])
    return next((number for number in reversed(found) if number != "."), found[0] if found else None)


def gsm8k_score(
    solution_str: str, ground_truth: str, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    answer = extract_solution(solution_str, method)
    if answer is None:
        return 0
    return score if answer == ground_truth else format_score


def _as_compute_score(rule: ScoringRule) -> Callable[[str, str], Any]:
    """Give a rule the signature of verl's `compute_score`, which is not told whether the response was truncated."""
    truncated = False
    return lambda solution_str, ground_truth: rule(solution_str, ground_truth, truncated)


def last_boxed_only_string(string: str) -> str | None:
    inside = scorers.last_boxed(string)
    return None if inside is None else f"\\boxed{{{inside}}}"


def remove_boxed(s: str) -> str:
    return s.removeprefix("\\boxed{").removesuffix("}")
