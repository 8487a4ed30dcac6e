"""What an episode earns when it, or the scoring of it, fails. Failing must never pay."""

from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

from verl_ext.config.settings import RewardSettings
from verl_ext.core.episode import Episode, Reward
from verl_ext.rewards.overlong import with_overlong_penalty


class FailureScore:
    """The reward for a failed episode, worked out from the rewards of others, usually its siblings.

    Its score, and each of its numeric extras, is the lower of 0 and the worst among those that did not fail.

    >>> siblings = [Reward(1.0, {"score": 1.0, "acc": True})]
    >>> FailureScore(siblings).apply_to(Reward(error="timed out")).extras
    {'score': 0.0, 'acc': 0.0}
    """

    def __init__(self, rewards: Iterable[Reward]) -> None:
        self._score = self._score_without_penalty = 0.0
        self._extras: dict[str, Any] = {"score": 0.0}
        for reward in (reward for reward in rewards if not reward.error):
            self._score = min(self._score, reward.score)
            self._score_without_penalty = min(self._score_without_penalty, reward.score - reward.penalty)
            for name, value in reward.extras.items():
                self._lower(name, value)

    def apply_to(self, failed: Reward) -> Reward:
        """Return the failed reward with this score. Its overlong penalty stays, so that failing cannot avoid it."""
        overlong = {name: failed.extras[name] for name in ("overlong_reward", "overlong") if name in failed.extras}
        # Penalties are negative, and part of each score. So take the lower of: the worst sibling's score; and the worst
        # score before any penalty, with this episode's own penalty added.
        score = min(self._score, self._score_without_penalty + failed.penalty)
        return replace(failed, score=score, extras=self._extras | overlong)

    def _lower(self, name: str, value: Any) -> None:
        """Lower an extra to `value`, if that is numeric and less than it."""
        if isinstance(value, Real):
            self._extras[name] = min(_total(self._extras.get(name, 0.0)), float(value))
        elif isinstance(value, list) and all(isinstance(part, Real) for part in value):  # lists are ranked by their sum
            self._extras[name] = min(self._extras.get(name, [0.0] * len(value)), value, key=_total)


def settle_failures(siblings: list[Episode], settings: RewardSettings, validation: bool) -> None:
    """Give each failed episode of a group its score, or leave it out of training. In validation, all count."""
    failure_score = FailureScore(episode.reward for episode in siblings)
    for episode in (episode for episode in siblings if episode.reward.error):
        failed = episode.reward
        length = len(episode.sampled)
        is_excused = settings.on_failure == "leave_out" or (settings.on_failure == "auto" and failed.outage)
        if not validation and (is_excused or length == 0):  # without tokens there is nothing to train on
            episode.reward = replace(failed, left_out=True)
        else:
            overlong = with_overlong_penalty(0.0, {}, settings.reward_kwargs, length)  # only the penalty is wanted
            episode.reward = failure_score.apply_to(replace(failed, extras=overlong.extras, penalty=overlong.penalty))


def describe_nondeterministic_failure(reward: Reward) -> str:
    """Give the cause, for a warning, of a reward whose `nondeterministic` is set: another run might differ there."""
    if not reward.error:
        return "a program in the sandbox reached its time limit"
    return "a tool or a judge was down" if reward.outage else "a tool or a reward ran out of time or memory, or died"


def _total(value: Any) -> float:
    """An extra may be a number in one reward and a list of numbers in another."""
    return float(sum(value) if isinstance(value, list) else value)
