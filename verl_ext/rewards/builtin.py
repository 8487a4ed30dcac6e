"""The built-in scorers, chosen by a row's data source. Each takes the response, the truth and `truncated`."""

import re
from typing import Any

from verl_ext.compat import reasoning_gym
from verl_ext.compat.verl.data_sources import verl_rule_for
from verl_ext.compat.verl.scorers import CODE_SOURCES, ScoringRule
from verl_ext.core.errors import UserError
from verl_ext.core.votes import INVALID, vote_key
from verl_ext.rewards.answers.final_answer import factorial_readings, final_answer, read_truth
from verl_ext.rewards.answers.notation import MAX_ANSWER_CHARS, plain
from verl_ext.rewards.answers.parts import sides
from verl_ext.rewards.answers.prose import closing_answer
from verl_ext.rewards.answers.quantities import read_quantity
from verl_ext.rewards.answers.truth import as_math
from verl_ext.rewards.reasoning_gym import reasoning_gym_scorer


def is_code(source: str) -> bool:
    """Tell whether a data source goes to the scorer in `code/`, which also needs a sandbox."""
    return source in ("code", *CODE_SOURCES) or source.startswith("code/")


def scorer_for(source: str) -> ScoringRule:
    """Return the scorer of a data source that is not code: an example's, one of verl's, or else the default scorer."""
    if source.startswith("searchR1"):
        raise UserError(
            f"No built-in scorer applies to the data source '{source}', whose answers are not mathematics. "
            "Give your own in reward.custom_reward_function.path."
        )
    if source == "addition":
        return addition
    if source == "pictures":
        return pictures
    if source.startswith(f"{reasoning_gym.SCHEME}/"):
        return reasoning_gym_scorer
    return verl_rule_for(source) or default_scorer


def default_scorer(response: str, truth: str, truncated: bool) -> dict[str, Any]:
    """The default scorer: find the response's final answer, and compare it with the truth by value."""
    from verl_ext.rewards.answers.equivalence import is_right  # sympy is slow to import
    from verl_ext.rewards.answers.vote_keys import key_of

    expected = read_truth(truth)
    answer = final_answer(response, expected, truncated)
    if not answer or not (pred := plain(answer[:MAX_ANSWER_CHARS])):
        return {"score": 0.0, "acc": False, "pred": INVALID}
    right = any(is_right(reading, expected) for reading in factorial_readings(answer, response))
    result = {"score": float(right), "acc": right, "pred": pred}
    key = key_of(answer, expected, right)  # for maj@k; it is left out where `pred` would vote in the same way
    return result if vote_key(key) == vote_key(pred) else result | {"pred_key": key}


def addition(response: str, truth: str, truncated: bool) -> dict[str, Any]:
    """Compare the response's last number with the truth. A sum such as `27 + 82` is not worked out, and is wrong."""
    answer = closing_answer(response.rstrip()[-MAX_ANSWER_CHARS:], read_truth(truth))
    found = sides(as_math(answer))[-1] if answer else ""
    quantity = read_quantity(found)
    pred = quantity.value if quantity and quantity.scale == 1 else found
    right = not truncated and vote_key(pred) == vote_key(truth) and not re.search("/|frac", pred)
    return {"score": float(right), "acc": right, "pred": pred or INVALID}


def pictures(response: str, truth: str, truncated: bool) -> dict[str, Any]:
    """A response is right if it ends by itself, and is the truth's digit and nothing else."""
    right = not truncated and response.strip() == truth
    return {"score": float(right), "acc": right, "pred": response.strip()[:MAX_ANSWER_CHARS] or INVALID}
