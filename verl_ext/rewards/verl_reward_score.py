"""Stand-ins for the package `verl.utils.reward_score`, with verl's names for functions and arguments.

`compat/verl/names.py` serves `MODULES` when a user's file imports from that package.
"""

import re
import string
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from verl_ext.compat.verl import geometry3k, scorers
from verl_ext.compat.verl.names import REWARD_SCORE
from verl_ext.core.votes import INVALID
from verl_ext.rewards.builtin import is_code, scorer_for
from verl_ext.sandbox.choice import default_sandbox, open_sandbox

_MAX_ANSWER_TAGS = 10
"""A search answer with more tags than this earns a quarter."""


def default_compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any] | None = None,
    sandbox_fusion_url: str | None = None,
    concurrent_semaphore: AbstractContextManager[Any] | None = None,
    memory_limit_mb: int | None = None,
    **_: Any,
) -> Any:
    """Score with the built-in scorer of the data source. Unlike that, it is not told if the response was cut off."""
    if is_code(data_source):
        with concurrent_semaphore or nullcontext():
            return _code_score(solution_str, ground_truth, data_source, extra_info, sandbox_fusion_url, memory_limit_mb)
    if data_source.startswith("searchR1"):
        return float(search_score(solution_str, ground_truth))
    return scorer_for(data_source)(solution_str, str(ground_truth), False)


def _code_score(
    response: str,
    truth: Any,
    source: str,
    extra_info: dict[str, Any] | None = None,
    url: str | None = None,
    memory_limit_mb: int | None = None,
    timeout_s: float | None = None,
    share_of_all: bool = False,
) -> float:
    from verl_ext.rewards.code.scorer import score_code, share_passed

    limits = default_sandbox().limits
    limits = replace(
        limits, timeout_s=timeout_s or limits.timeout_s, memory_limit_mb=memory_limit_mb or limits.memory_limit_mb
    )
    sandbox = open_sandbox(limits, url=url)
    if share_of_all:
        return share_passed(response, truth, sandbox)
    return score_code(response, truth, sandbox, data_source=source, extra_info=extra_info)["score"]


def prime_code_score(completion: str, test_cases: Any, continuous: bool = False) -> tuple[float, list[Any]]:
    """The second result is verl's details of each case, which are not kept here."""
    response = completion if "```" in completion else f"```python\n{completion}\n```"  # it also takes bare code
    return _code_score(response, test_cases, "apps" if continuous else "code"), []


def sandbox_fusion_score(
    sandbox_fusion_url: str,
    concurrent_semaphore: AbstractContextManager[Any] | None,
    memory_limit_mb: int | None,
    completion: str,
    test_cases: Any,
    continuous: bool = False,
    timeout: float | None = None,
) -> tuple[float, list[Any]]:
    """Return the share that passes: of the first ten cases if `continuous`, and otherwise of all."""
    score = partial(_code_score, url=sandbox_fusion_url, memory_limit_mb=memory_limit_mb, timeout_s=timeout)
    with concurrent_semaphore or nullcontext():
        return score(completion, test_cases, "apps", share_of_all=not continuous), []


def gsm8k_answer(solution_str: str, method: str = "strict") -> str | None:
    """Return the number after `#### ` if strict, and the last number anywhere if flexible."""
    if method not in ("strict", "flexible"):
        raise ValueError(f"The method is 'strict' or 'flexible', not {method!r}.")
    if method == "strict":
        return scorers.gsm8k_answer(solution_str)
    found = re.findall(r"-?[0-9.,]+", solution_str[-300:])
    return next((number for number in reversed(found) if number != "."), found[0] if found else None)


def gsm8k_score(
    solution_str: str, ground_truth: str, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    answer = gsm8k_answer(solution_str, method)
    if answer is None:
        return 0
    return score if answer == ground_truth else format_score


def last_boxed_only_string(string: str) -> str | None:
    inside = scorers.last_boxed(string)
    return None if inside is None else f"\\boxed{{{inside}}}"


def last_box_with_or_without_braces(string: str) -> str | None:
    r"""`math_reward` also reads `$\boxed 4$`."""
    _, bare_box, rest = string.rpartition("\\boxed ")
    return bare_box + rest.partition("$")[0] if bare_box else last_boxed_only_string(string)


def remove_boxed(s: str) -> str:
    if s.startswith("\\boxed "):
        return s.removeprefix("\\boxed ")
    return s.removeprefix("\\boxed{").removesuffix("}")


def normalize_final_answer(final_answer: str) -> str:
    return scorers.dapo_form(final_answer)


def is_correct_minerva(
    solution_str: str, gt: str, gt_need_extract: bool = False, answer_pattern: str = r"(?i)Answer\s*:\s*([^\n]+)"
) -> tuple[bool, str]:
    pred = scorers.dapo_form([INVALID, *re.findall(answer_pattern, solution_str)][-1])
    truth = (scorers.last_boxed(gt) or gt) if gt_need_extract else gt
    return pred == scorers.dapo_form(truth), pred


def is_correct_strict_box(pred: str, gt: str, pause_tokens_index: list[int] | None = None) -> tuple[int, str | None]:
    start = pause_tokens_index[-1] - 100 if pause_tokens_index else -100
    boxed = scorers.last_boxed(pred[start:])
    return 1 if boxed == gt else -1, boxed


def dapo_verify(
    solution_str: str, answer: str, strict_box_verify: bool = False, pause_tokens_index: list[int] | None = None
) -> tuple[bool, str | None]:
    is_right, stated = is_correct_minerva(solution_str, answer)
    _, boxed = is_correct_strict_box(solution_str, answer, pause_tokens_index)
    if strict_box_verify or (stated == INVALID and boxed is not None):
        return boxed == answer, boxed
    return is_right, stated


def dapo_score(
    solution_str: str, ground_truth: str, strict_box_verify: bool = False, pause_tokens_index: list[int] | None = None
) -> dict[str, Any]:
    is_right, pred = dapo_verify(solution_str[-300:], ground_truth, strict_box_verify, pause_tokens_index)
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": pred}


def math_score(solution_str: str, ground_truth: str) -> float:
    return scorers.math_boxed(solution_str, ground_truth, False)


def math_scores(data_sources: Any, solution_strs: Any, ground_truths: Any, extra_infos: Any) -> list[float]:
    return list(map(math_score, solution_strs, ground_truths))


def is_equiv(str1: str | None, str2: str | None, verbose: bool = False) -> bool:
    if str1 is None or str2 is None:
        return str1 is str2
    return scorers.math_form(str1) == scorers.math_form(str2)


def math_verify_score(model_output: str, ground_truth: str, timeout_score: float = 0, timeout: float = 30.0) -> float:
    """The deadline of the reward or the tool that calls this applies, in place of the last two arguments."""
    from verl_ext.rewards.answers.formulas import math_verify_accepts  # sympy is slow to import

    return float(math_verify_accepts(model_output, ground_truth))


def normalize_answer(s: str) -> str:
    """Drop case, punctuation, articles and extra spaces, as SQuAD's evaluation does."""
    bare = s.lower().translate(str.maketrans("", "", string.punctuation))
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", bare).split())


def _normalized(answers: str | list[str]) -> list[str]:
    return [normalize_answer(answer) for answer in ([answers] if isinstance(answers, str) else answers)]


def em_check(prediction: str, golden_answers: str | list[str]) -> int:
    return int(normalize_answer(prediction) in _normalized(golden_answers))


def subem_check(prediction: str, golden_answers: str | list[str]) -> int:
    return int(any(answer in normalize_answer(prediction) for answer in _normalized(golden_answers)))


def search_answer(solution_str: str) -> str | None:
    answers = re.findall(r"<answer>(.*?)</answer>", solution_str, re.DOTALL)
    return answers[-1].strip() if answers else None


def search_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    has_many_tags = max(map(solution_str.count, ("<answer>", "</answer>"))) > _MAX_ANSWER_TAGS
    return _search_score(em_check, solution_str, ground_truth, format_score, score / 4 if has_many_tags else score)


def search_substring_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    return _search_score(subem_check, solution_str, ground_truth, format_score, score)


def _search_score(check: Callable[[str, Any], int], response: str, truth: Any, wrong: float, right: float) -> float:
    if (answer := search_answer(response)) is None:
        return 0
    return right if check(answer, truth["target"]) else wrong


def _by_name(*functions: Callable[..., Any], **renamed: Callable[..., Any]) -> dict[str, Any]:
    return {function.__name__: function for function in functions} | renamed


_MATH = _by_name(
    remove_boxed,
    is_equiv,
    compute_score=math_score,
    strip_string=scorers.math_form,
    last_boxed_only_string=last_box_with_or_without_braces,
)
_SUBMODULES = {
    "gsm8k": _by_name(compute_score=gsm8k_score, extract_solution=gsm8k_answer),
    "geo3k": _by_name(geometry3k.compute_score, geometry3k.acc_reward, geometry3k.format_reward),
    "math_dapo": _by_name(
        last_boxed_only_string,
        remove_boxed,
        normalize_final_answer,
        is_correct_minerva,
        is_correct_strict_box,
        verify=dapo_verify,
        compute_score=dapo_score,
    ),
    "math_reward": _MATH,
    "math": _MATH,  # its name in earlier versions of verl
    "math_batch": _by_name(compute_score=math_score, compute_score_batched=math_scores),
    "math_verify": _by_name(compute_score=math_verify_score),
    "prime_code": _by_name(compute_score=prime_code_score),
    "sandbox_fusion": _by_name(compute_score=sandbox_fusion_score),
    "search_r1_like_qa_em": _by_name(
        normalize_answer,
        em_check,
        subem_check,
        extract_solution=search_answer,
        compute_score=search_score,
        compute_score_subem=search_substring_score,
    ),
}
MODULES = {f"{REWARD_SCORE}.{name}": members for name, members in _SUBMODULES.items()} | {
    REWARD_SCORE: _by_name(
        default_compute_score,
        _default_compute_score=default_compute_score,
        get_default_compute_score=lambda reward_name: default_compute_score,
    )
}
"""The members of each module, by the module's name in verl."""
