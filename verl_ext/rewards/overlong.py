"""DAPO's penalty for answers that come near the length limit."""

from typing import Any

from verl_ext.config.settings import Overlong
from verl_ext.core.episode import Reward


def shaped(score: float, extras: dict[str, Any], overlong: Overlong | None, length: int) -> Reward:
    """`length` counts the tokens that the policy sampled. An episode with several contexts can exceed the limit."""
    excess = min(length - (overlong.limit - overlong.buffer), overlong.buffer) if overlong else 0
    penalty = -overlong.factor * excess / overlong.buffer if overlong and excess > 0 else 0.0
    if overlong and overlong.log:
        extras = extras | {"overlong_reward": penalty, "overlong": penalty < 0}
    return Reward(score + penalty, extras, penalty=penalty)
