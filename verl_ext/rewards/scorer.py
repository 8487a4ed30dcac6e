"""Scoring episodes: in killable processes, or in this one where a debugger can reach the reward."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from verl_ext.config.settings import RewardSettings
from verl_ext.core.episode import Episode, Reward
from verl_ext.core.errors import UserError
from verl_ext.core.outages import pause_before
from verl_ext.core.task import Task
from verl_ext.rewards.request import RewardRequest
from verl_ext.rewards.scoring import Scoring
from verl_ext.system.concurrency import together
from verl_ext.system.pool import MAX_TIMEOUTS, ProcessPool
from verl_ext.system.timeline import span

if TYPE_CHECKING:  # it needs torch
    from verl_ext.rewards.model_worker import RewardModelWorker


class Scorer:
    def __init__(self, settings: RewardSettings, models: "Sequence[RewardModelWorker]" = ()) -> None:
        self._settings, self._models, self.takes_groups = settings, models, False
        handler = partial(Scoring, settings)
        self.pool = ProcessPool(handler, settings.processes, settings.timeout_s, "scoring", "reward.timeout_s")
        self._places = asyncio.Semaphore(settings.concurrency) if settings.concurrency else nullcontext()

    async def start(self) -> None:
        if self._settings.processes:
            await self.pool.start()
            self.takes_groups = (await self.pool.call([])).result
        else:
            self._scoring = Scoring(self._settings)
            self.takes_groups = await self._scoring.begin([])

    async def close(self) -> None:
        await self.pool.close()

    async def submit(self, episode: Episode, request: RewardRequest) -> None:
        """Give the episode its reward: now, or in `complete` if a reward takes whole groups."""
        if self.takes_groups:
            episode.unscored = request
        else:
            episode.reward = await self.score(request)

    async def complete(self, siblings: Iterable[Episode]) -> None:
        if waiting := [episode for episode in siblings if episode.unscored]:
            for episode, reward in zip(waiting, await self.score_all([own.unscored for own in waiting]), strict=True):
                episode.reward, episode.unscored = reward, None

    async def score(self, request: RewardRequest) -> Reward:
        return (await self.score_all([request]))[0]

    async def score_all(self, requests: list[RewardRequest]) -> list[Reward]:
        """A reward's failure is in the result. Only a pool that cannot run at all raises."""
        with span("reward"):
            if self._models:
                model = self._models[requests[0].task.draw % len(self._models)]  # siblings end together: a batch
                scores = await together(model.score(one.messages, one.task.template_variables) for one in requests)
                requests = [replace(own, model_score=score) for own, score in zip(requests, scores, strict=True)]
            for attempt in range(self._settings.retries + 1):
                if attempt:
                    await asyncio.sleep(pause_before(attempt))
                async with self._places:
                    rewards = await self._attempt(requests)
                if not any(map(_is_outage, rewards)):
                    break
        rule = self._settings.on_failure
        return [
            replace(own, left_out=rule == "leave_out" or (rule == "auto" and _is_outage(own))) if own.error else own
            for own in rewards
        ]

    async def _attempt(self, requests: list[RewardRequest]) -> list[Reward]:
        if not self._settings.processes:
            return await self._scoring.begin(requests)
        outcome, task = await self.pool.call(requests), requests[0].task
        rewards = outcome.result
        if outcome.timed_out:
            rewards = [Reward(error=f"Scoring row {task.row_index} timed out.", by_chance=True)] * len(requests)
        elif outcome.death:
            rewards = [Reward(error=f"The scoring process {outcome.death}, on {task.where}.")] * len(requests)
        return [replace(reward, timeouts=outcome.timeouts) for reward in rewards]


def _is_outage(reward: Reward) -> bool:
    return reward.by_chance and reward.timeouts < MAX_TIMEOUTS


async def try_reward(settings: RewardSettings, task: Task, group_size: int = 1) -> Reward:
    """Score a made-up answer that states the truth, so that a broken reward shows before any model loads."""
    text = f"Answer: {task.ground_truth}"
    request = RewardRequest(task=task, response=text, before_last_turn="", raw_response=text, response_ids=[0], seed=0)
    if (reward := await score_once(settings, request, group_size)).error:
        raise UserError(reward.error)
    return reward


async def score_once(settings: RewardSettings, request: RewardRequest, group_size: int) -> Reward:
    task, response = request.task, request.response
    scorer = Scorer(replace(settings, processes=min(settings.processes, 1)))
    try:
        await scorer.start()
        reward, *_ = await scorer.score_all([request] * (group_size if scorer.takes_groups else 1))
    finally:
        await scorer.close()
    if reward.timeouts == MAX_TIMEOUTS:
        raise UserError(
            f"The reward did not return within {settings.timeout_s:g} s on {task.where}. "
            "Make it faster, or raise reward.timeout_s."
        )
    if reward.error:
        advice = f"The response tried was {response!r:.100}; a reward must take any text."
        return replace(reward, error=f"{reward.error}\n{advice}")
    return reward
