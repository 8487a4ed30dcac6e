"""DAPO's penalty for answers that come near the length limit."""

from typing import Any

from verl_ext.config.schema import RewardKwargs
from verl_ext.core.episode import Reward


def with_overlong_penalty(score: float, extras: dict[str, Any], settings: RewardKwargs, length: int) -> Reward:
    """Return the reward with its overlong penalty. `length` counts the tokens that the policy sampled.

    penalty = -penalty_factor * (length - (max_resp_len - buffer.len)) / buffer.len, once the length is in the buffer.
    An episode with several segments can exceed the length limit, so the penalty is capped at its factor.
    """
    buffer = settings.overlong_buffer_cfg
    excess = min(length - (settings.max_resp_len - buffer.len), buffer.len) if buffer.enable else 0
    penalty = -buffer.penalty_factor * excess / buffer.len if excess > 0 else 0.0
    if buffer.enable and buffer.log:
        extras = extras | {"overlong_reward": penalty, "overlong": penalty < 0}
    return Reward(score + penalty, extras, penalty=penalty)
