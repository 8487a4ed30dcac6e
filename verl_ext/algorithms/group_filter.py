"""Whether a group is trained on and, if not, why."""

from collections.abc import Sequence
from enum import StrEnum
from numbers import Real
from typing import Any

from verl_ext.config.settings import FilterSettings
from verl_ext.core.episode import Reward
from verl_ext.core.errors import UserError
from verl_ext.core.summaries import Group

TOLERANCE = 1e-6


class Verdict(StrEnum):
    KEPT = "groups_kept"
    ALL_WRONG = "groups_all_wrong"
    ALL_RIGHT = "groups_all_right"
    FLAT = "groups_flat"
    FAILED = "groups_failed"
    DROPPED = "prompts_dropped"


def metric_value(metric: str, reward: Reward, key: str = "algorithm.filter_groups.metric") -> float:
    """A metric that has a value for each token or part of an answer counts by its sum."""
    if metric in ("seq_reward", "seq_final_reward"):
        return reward.score
    value = reward.extras.get(metric)
    parts: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(part, Real) for part in parts):
        offered = [name for name, extra in reward.extras.items() if isinstance(extra, Real)]
        raise UserError(
            f"{key} is '{metric}', but the reward gives no number of that name. "
            f"Return one, or choose from: {', '.join([*offered, 'seq_reward', 'seq_final_reward'])}."
        )
    return float(sum(parts))


def varies(values: Sequence[float]) -> bool:
    """The filter and the advantages must agree on this."""
    return max(values) - min(values) > TOLERANCE


class GroupFilter:
    def __init__(self, settings: FilterSettings | None) -> None:
        self._settings, self._rule = settings, settings.rule.load() if settings and settings.rule else None

    def __call__(self, group: Group, final_rewards: list[float] | None = None) -> Verdict:
        rewards = [episode.reward for episode in group.counted]
        if not group.episodes:
            return Verdict.DROPPED
        if not rewards or len(rewards) == 1 < len(group.episodes):  # no baseline is left
            return Verdict.FAILED
        if not self._settings:
            return Verdict.KEPT
        if all(reward.error for reward in rewards):  # there are no metrics to compare
            return Verdict.KEPT if len(rewards) == 1 else Verdict.ALL_WRONG
        values = final_rewards or [metric_value(self._settings.metric, reward) for reward in rewards]
        if self._rule(values) if self._rule else len(values) == 1 or varies(values):
            return Verdict.KEPT
        return _kind_of(list(map(_outcome, rewards)))


def uniform_outcome(rewards: Sequence[Reward]) -> Verdict | None:
    """Whether the episodes are all wrong, all right, or equal in between. None if they differ."""
    outcomes = list(map(_outcome, rewards))
    return None if varies(outcomes) else _kind_of(outcomes)


def _kind_of(outcomes: list[float]) -> Verdict:
    if max(outcomes) <= TOLERANCE:
        return Verdict.ALL_WRONG
    return Verdict.ALL_RIGHT if min(outcomes) >= 1 - TOLERANCE else Verdict.FLAT


def _outcome(reward: Reward) -> float:
    accuracy = reward.extras.get("acc")
    return float(accuracy) if isinstance(accuracy, Real) else reward.score - reward.penalty
