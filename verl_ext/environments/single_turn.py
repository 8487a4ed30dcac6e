"""One prompt, one answer, one score."""

from typing import Any

from verl_ext.core.seeding import derive_seed
from verl_ext.core.task import Task
from verl_ext.environments.base import Policy
from verl_ext.rewards.scorer import Scorer
from verl_ext.rewards.scoring import RewardRequest
from verl_ext.system.timeline import span


class SingleTurn:
    def __init__(self, tokenizer: Any, scorer: Scorer) -> None:
        self._tokenizer, self._scorer = tokenizer, scorer

    async def play(self, task: Task, policy: Policy) -> None:
        policy.observe(task.token_ids or [])
        answer, episode = await policy.sample(), policy.episode
        episode.text = self._tokenizer.decode(answer, skip_special_tokens=True)
        request = RewardRequest(
            task,
            response=episode.text,
            response_length=len(answer),
            truncated=episode.end == "length",
            seed=derive_seed(policy.seed, "reward"),
            raw_response=self._tokenizer.decode(answer, skip_special_tokens=False),
        )
        with span("reward"):
            episode.reward = await self._scorer.score(request)
