"""Building the request that a reward gets for a finished episode."""

from typing import Any

from verl_ext.core.episode import Episode
from verl_ext.core.model_input import Item
from verl_ext.core.seeding import derive_seed
from verl_ext.core.task import Task
from verl_ext.rewards.request import RewardRequest


def reward_request(task: Task, episode: Episode, seed: int, tokenizer: Any, before: str) -> RewardRequest:
    """Describe the episode for its reward. `before` is the text that the model read just before its last turn."""
    sampled, last = episode.sampled, episode.turns[-1].answer.tokens
    raw = tokenizer.decode(sampled, skip_special_tokens=False)
    raw_last = raw if last == sampled else tokenizer.decode(last, skip_special_tokens=False)
    return RewardRequest(
        task=task,
        response=episode.text,
        seed=derive_seed(seed, "reward"),
        whole_response=_whole_response(episode, tokenizer) if len(episode.turns) > 1 else None,
        raw_last_turn=raw_last,
        before_last_turn=before,
        raw_response=raw,
        response_ids=sampled,
        finish_reason=episode.end,
        step=min(episode.versions),
    )


def _whole_response(episode: Episode, tokenizer: Any) -> str:
    """Return the text of each segment from its first sampled token on, without special tokens and images."""
    chunks = [segment.input.chunks(segment.trained.index(True)) for segment in episode.segments if any(segment.trained)]
    responses = [[token for chunk in each if not isinstance(chunk, Item) for token in chunk] for each in chunks]
    return "\n".join(tokenizer.decode(tokens, skip_special_tokens=True) for tokens in responses)
