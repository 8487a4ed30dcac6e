"""Scorers, overlong shaping and the killable pool of scoring processes."""

from verl_ext.rewards.pool import RewardPool, try_reward
from verl_ext.rewards.spec import RewardRequest, RewardResult, RewardSpec

__all__ = ["RewardPool", "RewardRequest", "RewardResult", "RewardSpec", "try_reward"]
