"""Whether a group is trained on and, if not, why."""

from collections.abc import Callable
from enum import StrEnum
from numbers import Real
from typing import Any

from verl_ext.algorithms.spread import TOLERANCE, varies
from verl_ext.config.schema import FilterGroups
from verl_ext.core.errors import UserError
from verl_ext.core.records import Group, Tag


class Verdict(StrEnum):
    KEPT = "groups_kept"
    ALL_WRONG = "groups_all_wrong"
    ALL_RIGHT = "groups_all_right"
    FLAT = "groups_flat"
    FAILED = "groups_failed"
    DROPPED = "prompts_dropped"


def metric_value(metric: str, score: float, extras: dict[str, Any]) -> float:
    """A metric that has a value for each token or part of an answer counts by its sum."""
    if metric in ("seq_reward", "seq_final_reward"):
        return score
    value = extras.get(metric)
    parts: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(part, Real) for part in parts):
        offered = [name for name, extra in extras.items() if isinstance(extra, Real)]
        raise UserError(
            f"algorithm.filter_groups.metric is '{metric}', but the reward gives no number of that name. "
            f"Return one, or choose from: {', '.join([*offered, 'seq_reward', 'seq_final_reward'])}."
        )
    return float(sum(parts))


class GroupFilter:
    def __init__(self, settings: FilterGroups, custom: Callable[[list[float]], bool] | None = None) -> None:
        self._settings, self._custom = settings, custom

    def __call__(self, group: Group, final_rewards: list[float] | None = None) -> Verdict:
        if not group.tags:
            return Verdict.DROPPED
        if all(tag.error for tag in group.tags):
            return Verdict.FAILED
        if not self._settings.enable:
            return Verdict.KEPT
        values = final_rewards or [metric_value(self._settings.metric, tag.score, tag.extras) for tag in group.tags]
        if self._custom(values) if self._custom else len(values) == 1 or varies(values):
            return Verdict.KEPT
        outcomes = [_outcome(tag) for tag in group.tags]
        if max(outcomes) <= TOLERANCE:
            return Verdict.ALL_WRONG
        return Verdict.ALL_RIGHT if min(outcomes) >= 1 - TOLERANCE else Verdict.FLAT


def _outcome(tag: Tag) -> float:
    accuracy = tag.extras.get("acc")
    return float(accuracy) if isinstance(accuracy, Real) else tag.score
