"""Replaying episodes that an earlier format recorded."""

import json
from dataclasses import replace

from verl_ext.core.episode import Episode


def settle_recorded_failures(record: str, siblings: list[Episode]) -> None:
    """Score a group's failed episodes as the recorded run did, if its record has format 2.

    That format did not record their scores. It gave them the worst sibling's, or left them out if all had failed.
    Only records of later formats have a `format` entry.
    """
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
