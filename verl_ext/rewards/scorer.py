"""Scoring episodes: in killable processes, or in this one where a debugger can reach the reward."""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from verl_ext.config.settings import RewardSettings
from verl_ext.core.episode import Episode, Reward
from verl_ext.core.errors import UserError
from verl_ext.core.outages import pause_before
from verl_ext.core.task import Task
from verl_ext.processes.pool import MAX_TIMEOUTS, ProcessPool
from verl_ext.rewards.reasoning_gym import stated_answer
from verl_ext.rewards.request import RewardRequest
from verl_ext.rewards.runner import RewardRunner, RewardTraits, runner_for_process
from verl_ext.sandbox.choice import use_by_default
from verl_ext.system.activity import bounded_waits
from verl_ext.system.concurrency import together
from verl_ext.system.timeline import span
from verl_ext.user_code import Reads

if TYPE_CHECKING:  # Importing it would load torch.
    from verl_ext.rewards.model_worker import RewardModelWorker

logger = logging.getLogger(__name__)
_MIN_LOGGED_PAUSE_S = 10
UNSEEN_IMAGES = (
    "The reward model reads only text, and gets [image] in place of each image. If the score depends on them, call a "
    "judge from a reward function that names the argument `images`."
)


class Scorer:
    """Gives episodes their rewards. It calls the reward in a pool of processes, and retries after an outage.

    A reward model, if there is one, is asked first. With `reward.num_workers=0` there is no pool and no deadline.
    """

    def __init__(self, settings: RewardSettings, models: "Sequence[RewardModelWorker]" = ()) -> None:
        self._settings, self._models = settings, models
        self.takes_groups = False
        handler = partial(runner_for_process, settings)
        self.pool = ProcessPool(handler, settings.processes, settings.timeout_s, "scoring", "reward.timeout_s")
        self._call_slots = asyncio.Semaphore(settings.concurrency) if settings.concurrency else nullcontext()
        self._next_warning_at = 0.0
        self._has_warned_of_images = False
        self._cleanup = ExitStack()

    async def start(self) -> None:
        if self._settings.processes:
            await self.pool.start()
        else:
            self._cleanup.enter_context(use_by_default(self._settings.sandbox_choice))
            self._runner = RewardRunner(self._settings)
        self.takes_groups = (await self.traits()).takes_groups

    async def traits(self) -> RewardTraits:
        """Ask the process that has loaded the reward whether it takes whole groups, and which files it has read."""
        if not self._settings.processes:
            return await self._runner.begin("traits")
        return (await self.pool.call("traits")).result or RewardTraits(self.takes_groups, Reads())

    async def close(self) -> None:
        self._cleanup.close()
        await self.pool.close()

    async def submit(self, episode: Episode, request: RewardRequest) -> None:
        """Give the episode its reward: now, or in `complete` if a reward takes whole groups."""
        if self.takes_groups:
            episode.unscored = request
        else:
            episode.reward = await self.score(request)

    async def complete(self, siblings: Iterable[Episode]) -> None:
        """Score the episodes of a finished group that `submit` has left waiting for their siblings."""
        if waiting := [episode for episode in siblings if episode.unscored]:
            rewards = await self._score_group([episode.unscored for episode in waiting])
            for episode, reward in zip(waiting, rewards, strict=True):
                episode.reward, episode.unscored = reward, None

    async def score(self, request: RewardRequest) -> Reward:
        return (await self.score_all([request]))[0]

    async def score_all(self, requests: list[RewardRequest]) -> list[Reward]:
        """Score answers to one prompt in one call. A reward that fails gives results with `error` set.

        This raises only if the pool cannot run at all.
        """
        with span("reward"):
            if self._models:
                # Siblings go to the same model, because they end at about the same time and can share a batch.
                model = self._models[requests[0].task.draw % len(self._models)]
                self._warn_of_added_images(requests)
                scores = await together(model.score(one.text_messages, one.task.template_variables) for one in requests)
                requests = [
                    replace(request, model_score=score) for request, score in zip(requests, scores, strict=True)
                ]
            for attempt in itertools.count(1):
                async with self._call_slots:
                    rewards, retries = await self._attempt(requests)
                if attempt > retries:
                    break
                with bounded_waits:
                    await asyncio.sleep(self._pause(attempt, max(reward.retry_after_s for reward in rewards)))
        return rewards

    def _warn_of_added_images(self, requests: list[RewardRequest]) -> None:
        """Warn once that the reward model misses an agent's images. Of the data's, the run warns at its start."""
        if not self._has_warned_of_images and any(one.images != one.task.images for one in requests):
            self._has_warned_of_images = True
            logger.warning("%s", UNSEEN_IMAGES)

    async def _score_group(self, requests: list[RewardRequest]) -> list[Reward]:
        """Score a group in one call, without letting one answer make the call fail for all.

        If it fails, each answer is tried alone, and those that pass are then scored together.
        """
        rewards = await self.score_all(requests)
        if len(requests) == 1 or not all(reward.error and not reward.outage for reward in rewards):
            return rewards
        alone = await together(map(self.score, requests))
        harmless = [number for number, reward in enumerate(alone) if not reward.error]
        if not 0 < len(harmless) < len(requests):
            return rewards
        again = dict(zip(harmless, await self.score_all([requests[number] for number in harmless]), strict=True))
        return [again.get(number, reward) for number, reward in enumerate(alone)]

    async def _attempt(self, requests: list[RewardRequest]) -> tuple[list[Reward], int]:
        """Call the reward once. Return the rewards, and how many retries that kind of outcome is allowed."""
        if not self._settings.processes:
            rewards = await self._runner.begin(requests)
            return rewards, self._retries_after(rewards)
        outcome = await self.pool.call(requests)
        task = requests[0].task
        if outcome.timed_out or outcome.crash_reason:  # The pool has already retried it.
            cause = f"The scoring process {outcome.crash_reason}," if outcome.crash_reason else "Scoring timed out"
            failed = Reward(error=f"{cause} on {task.where}.", nondeterministic=True, timeouts=outcome.timeouts)
            return [failed] * len(requests), 0
        rewards = [replace(reward, timeouts=outcome.timeouts) for reward in outcome.result]
        return rewards, self._retries_after(rewards)

    def _retries_after(self, rewards: list[Reward]) -> int:
        """Return the retries allowed: all after an outage, and one after a transient error such as a timeout."""
        if any(reward.outage for reward in rewards):
            return self._settings.max_retries
        if any(reward.error and reward.nondeterministic for reward in rewards):
            return min(self._settings.max_retries, 1)
        return 0

    def _pause(self, attempt: int, retry_after_s: float) -> float:
        """Return the seconds to wait before the next attempt. Of long pauses that overlap, only one is logged."""
        seconds = pause_before(attempt, retry_after_s)
        if seconds >= _MIN_LOGGED_PAUSE_S and time.monotonic() >= self._next_warning_at:
            self._next_warning_at = time.monotonic() + seconds
            logger.warning("The reward's service is down or busy. Trying again in %.0f s.", seconds)
        return seconds


async def try_reward(settings: RewardSettings, task: Task, group_size: int = 1) -> tuple[Reward, Reads]:
    """Score a made-up answer that states the truth, so that a broken reward shows before any model loads."""
    text = f"Answer: {stated_answer(task.ground_truth)}"
    request = RewardRequest(task=task, response=text, before_last_turn="", raw_response=text, response_ids=[0], seed=0)
    reward, reads = await score_once(settings, request, group_size)
    if reward.error:
        raise UserError(reward.error)
    return reward, reads


async def score_once(settings: RewardSettings, request: RewardRequest, group_size: int) -> tuple[Reward, Reads]:
    """Score one answer in a scorer of its own. Also return the files that the reward read, to load and to score."""
    request = replace(request, is_trial=True)
    scorer = Scorer(settings.replace(processes=min(settings.processes, 1)))
    try:
        await scorer.start()
        reward, *_ = await scorer.score_all([request] * (group_size if scorer.takes_groups else 1))
        reads = (await scorer.traits()).reads
    finally:
        await scorer.close()
    if reward.timeouts == MAX_TIMEOUTS:
        raise UserError(
            f"The reward did not return within {settings.timeout_s:g} s on {request.task.where}. "
            "Make it faster, or raise reward.timeout_s."
        )
    if reward.error:
        advice = (
            f"The response tried was {request.response!r:.100}. If that is the cause, make the reward take any text."
        )
        return replace(reward, error=f"{reward.error}\n{advice}"), reads
    return reward, reads
