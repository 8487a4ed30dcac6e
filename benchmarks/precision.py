"""Measuring each side in bfloat16 as well as in float32, and choosing the quicker."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from statistics import median
from typing import Any

Results = dict[str, dict[str, Any]]
Measurements = dict[str, Callable[[], dict[str, Any]]]
BFLOAT16 = "bfloat16."
"""What the name of a measurement in bfloat16 starts with."""
_COMPARED = "*.short", "*.long_answers", "*.dapo_shape*", "*.episodes", "*.generation", "*.target.*", "ours.learning.*"


def our_settings(precision: str) -> tuple[str, str]:
    return f"rollout.dtype={precision}", f"actor.fsdp_config.dtype={precision}"


def in_both(float32: Measurements, bfloat16: Measurements) -> Measurements:
    """Follow each measurement that is compared with a peer by the same one in bfloat16."""
    both: Measurements = {}
    for name, measure in float32.items():
        both[name] = measure
        if any(fnmatchcase(name, pattern) for pattern in _COMPARED):
            both[BFLOAT16 + name] = bfloat16[name]
    return both


def quicker(results: Results) -> Results:
    """Return each side's results in its quicker precision, which each names as `precision`.

    The seeds of one measurement are chosen together, by their median, so that no side gets its luckier run of each.
    """
    costs: dict[str, list[float]] = {}
    for name, result in results.items():
        costs.setdefault(without_seed(name), []).append(_cost(result))

    def is_quicker_in_bfloat16(name: str) -> bool:
        kind = without_seed(name)
        return BFLOAT16 + kind in costs and (kind not in costs or median(costs[BFLOAT16 + kind]) < median(costs[kind]))

    return {
        name.removeprefix(BFLOAT16): result | {"precision": "bfloat16" if name.startswith(BFLOAT16) else "float32"}
        for name, result in results.items()
        if name.startswith(BFLOAT16) == is_quicker_in_bfloat16(name.removeprefix(BFLOAT16))
    }


def without_seed(name: str) -> str:
    return name.rpartition(".")[0] if ".target." in name else name


def _cost(result: dict[str, Any]) -> float:
    """Return the figure that the table shows, so that less is better."""
    if isinstance(result.get("seconds"), int | float):  # from launch to the target
        return result["seconds"]
    values = [1 / rate for rate in result["tokens_per_s"]] if "tokens_per_s" in result else result.get("step_s", [0.0])
    return median(values[1:] or values)
