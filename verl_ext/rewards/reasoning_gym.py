"""The scorer of reasoning-gym's rows: it finds a response's bare answer, and hands that to the generator's scorer."""

import json
import re
from typing import Any

from verl_ext.compat.reasoning_gym.scoring import score_entry
from verl_ext.core.votes import INVALID
from verl_ext.rewards.answers.boxes import find_boxes
from verl_ext.rewards.answers.final_answer import MARKER, answer_tag_content, final_answer
from verl_ext.rewards.answers.notation import MAX_ANSWER_CHARS, plain
from verl_ext.rewards.answers.thinking import without_thinking
from verl_ext.rewards.answers.truth import Truth

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_MARKDOWN = "*` "


def reasoning_gym_scorer(response: str, truth: str, truncated: bool) -> dict[str, Any]:
    """Score with the generator's own scorer. `truth` is the JSON that `data/sources/reasoning_gym.py` gives a row.

    Partial credit stays in `score`, and only a full score counts as right.
    """
    try:
        task = json.loads(truth)
        name, settings, entry = task["generator"], task["settings"], task["entry"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            "This row has no reasoning-gym entry. Read it from reasoning-gym://NAME/train, or give another data_source."
        ) from None
    answer = bare_answer(response, truncated, example=str(task.get("answer")))
    if not answer:
        return {"score": 0.0, "acc": False, "pred": INVALID}
    score = score_entry(name, settings, answer, entry)
    return {"score": score, "acc": score >= 1, "pred": answer[:MAX_ANSWER_CHARS]}


def stated_answer(truth: Any) -> Any:
    """Return the right answer within the truth of a reasoning-gym row. Any other truth is its own answer."""
    return json.loads(truth)["answer"] if str(truth).startswith('{"generator": ') else truth


def bare_answer(response: str, truncated: bool, example: str) -> str | None:
    """Return the answer without the words around it. Grids and lists keep their lines and their spelling.

    Only the form of `example`, a right answer, is used: whether it is a number, and whether it ends with a full stop.
    """
    reply = without_thinking(response)
    if tagged := answer_tag_content(reply, truncated):
        return tagged
    if _NUMBER.fullmatch(example):
        number = final_answer(reply, Truth("0"), truncated)
        return number and plain(number[:MAX_ANSWER_CHARS])
    if boxes := find_boxes(reply):
        return boxes[-1].text
    if truncated:
        return None
    # "####" is a row of many puzzles' grids, so it announces nothing here.
    if markers := [marker for marker in MARKER.finditer(reply) if not marker["hashes"]]:
        stated = reply[markers[-1].end() :].strip()
        if "\n" in stated or example.endswith("."):
            return stated
        return stated.strip(_MARKDOWN).removesuffix(".").strip(_MARKDOWN)
    return reply.strip()
