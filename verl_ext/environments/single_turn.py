"""One prompt, one answer, one score."""

from typing import Any

from verl_ext.core.episode import Turn
from verl_ext.core.task import Task
from verl_ext.environments.base import Policy
from verl_ext.environments.judging import reward_request
from verl_ext.rewards.answers.thinking import with_tags
from verl_ext.rewards.scorer import Scorer


class SingleTurn:
    """The `Environment` without an agent: it samples one answer to the prompt, and has it scored."""

    def __init__(self, tokenizer: Any, scorer: Scorer) -> None:
        self._tokenizer, self._scorer = tokenizer, scorer

    async def play(self, task: Task, policy: Policy) -> None:
        episode, turn = policy.episode, Turn(task.model_input, policy.seed)
        await policy.sample(turn)
        episode.add(turn)
        episode.end = turn.finish_reason
        episode.text = self._tokenizer.decode(episode.sampled, skip_special_tokens=True)
        request = reward_request(task, episode, policy.seed, self._tokenizer, task.text)
        episode.dump_fields = {"response": with_tags(episode.text, request.raw_response, "")}
        await self._scorer.submit(episode, request)
