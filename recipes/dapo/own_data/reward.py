"""A reward for questions.csv: the right number earns 1, and naming the unit a little more."""

import re
from typing import Any


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, Any], unit_bonus: float = 0.1
) -> dict[str, Any]:
    numbers = re.findall(r"\d+", solution_str.replace(",", ""))
    pred = numbers[-1] if numbers else ""
    right = pred == ground_truth
    # Columns besides the question and the answer arrive in extra_info.
    has_unit = extra_info["unit"] in solution_str.lower()
    # `score` is trained on, `acc` feeds the group filter, and every entry is logged.
    return {"score": right + unit_bonus * has_unit, "acc": right, "pred": pred, "has_unit": has_unit}
