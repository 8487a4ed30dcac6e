"""Scoring episodes: in killable processes, or in this one where a debugger can reach the reward."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from verl_ext.config.settings import RewardSettings
from verl_ext.core.episode import Reward
from verl_ext.core.errors import UserError
from verl_ext.core.task import Task
from verl_ext.rewards.scoring import RewardRequest, Scoring
from verl_ext.system.pool import ProcessPool

if TYPE_CHECKING:  # it needs torch
    from verl_ext.rewards.model_worker import RewardModelWorker


class Scorer:
    def __init__(self, settings: RewardSettings, models: "Sequence[RewardModelWorker]" = ()) -> None:
        self._settings, self._models = settings, models
        handler = partial(Scoring, settings)
        self.pool = ProcessPool(handler, settings.processes, settings.timeout_s, "scoring", "reward.timeout_s")

    async def start(self) -> None:
        if self._settings.processes:
            return await self.pool.start()
        self._scoring = Scoring(self._settings)

    async def close(self) -> None:
        await self.pool.close()

    async def score(self, request: RewardRequest) -> Reward:
        """A reward's failure is in the result. Only a pool that cannot run at all raises."""
        if self._models:
            model = self._models[request.task.draw % len(self._models)]  # siblings end together, and make a batch
            request = replace(request, model_score=await model.score(request.messages))
        if not self._settings.processes:
            return await self._scoring.begin(request)
        outcome, where = await self.pool.call(request), request.task.where
        if outcome.timed_out:
            return Reward(error=f"Scoring row {request.task.row_index} timed out.", timed_out=True, timeouts=2)
        reward = Reward(error=f"The scoring process {outcome.death}, on {where}.") if outcome.death else outcome.result
        return replace(reward, timeouts=outcome.timeouts)


async def try_reward(settings: RewardSettings, task: Task) -> Reward:
    """Score a made-up answer that states the truth, so that a broken reward shows before any model loads."""
    text = f"Answer: {task.ground_truth}"
    request = RewardRequest(task=task, response=text, before_last_turn="", raw_response=text, response_ids=[0], seed=0)
    if (reward := await score_once(settings, request)).error:
        raise UserError(reward.error)
    return reward


async def score_once(settings: RewardSettings, request: RewardRequest) -> Reward:
    task, response = request.task, request.response
    scorer = Scorer(replace(settings, processes=min(settings.processes, 1)))
    try:
        await scorer.start()
        reward = await scorer.score(request)
    finally:
        await scorer.close()
    if reward.timed_out:
        raise UserError(
            f"The reward did not return within {settings.timeout_s:g} s on {task.where}. "
            "Make it faster, or raise reward.timeout_s."
        )
    if reward.error:
        advice = f"The response tried was {response!r:.100}; a reward must take any text."
        return replace(reward, error=f"{reward.error}\n{advice}")
    return reward
