"""Reading what earlier formats stored, in today's terms."""

import json
from dataclasses import replace

from verl_ext.core.episode import Episode


def settle_recorded_failures(record: str, siblings: list[Episode]) -> None:
    """A record of format 2 lacks the scores of failed episodes. A replay must give them those that the run gave."""
    failed = [episode for episode in siblings if episode.reward.error and not episode.reward.left_out]
    if not failed or "format" in json.loads(record):
        return
    scored = [episode.reward for episode in siblings if not episode.reward.error]
    worst = min(scored, key=lambda reward: reward.score, default=None)
    for episode in failed:
        if worst:
            episode.reward = replace(episode.reward, score=worst.score, extras=worst.extras)
        else:
            episode.reward = replace(episode.reward, left_out=True)
