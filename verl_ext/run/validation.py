"""Generating and scoring the validation prompts."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from numbers import Real

from verl_ext.config.plan import Plan
from verl_ext.core.errors import RewardFailures
from verl_ext.core.records import Group
from verl_ext.core.task import Prompt
from verl_ext.data.stream import PromptStream
from verl_ext.run.prompts import read_prompt
from verl_ext.tracking.validation import Answer


async def answer_all(plan: Plan, stream: PromptStream, produce: Callable[[Prompt], Awaitable[Group]]) -> list[Group]:
    """Return a group for each prompt, in order."""
    places = asyncio.Semaphore(4 * plan.num_rollout_workers * plan.engine_slots)

    async def answer(draw: int) -> Group:
        async with places:
            prompt = await read_prompt(stream, draw)
            question = hashlib.sha256(repr((prompt.token_ids, prompt.ground_truth)).encode()).hexdigest()
            return replace(await produce(prompt), question=question)

    tasks = [asyncio.create_task(answer(draw)) for draw in range(len(stream))]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(tasks)


def scored_answers(groups: list[Group]) -> list[Answer]:
    """An answer that could not be scored counts as the worst that could, and as wrong."""
    tags = [tag for group in groups for tag in group.tags]
    scored = [tag for tag in tags if not tag.error]
    if 2 * len(scored) < len(tags):
        first = next(tag.error for tag in tags if tag.error)
        raise RewardFailures(
            f"Scoring failed for {len(tags) - len(scored)} of {len(tags)} validation answers. Fix the reward "
            f"function or raise reward.timeout_s. The first failure:\n{first}"
        )
    worst = min((tag.score for tag in scored), default=0.0)
    wrong = {"acc": 0.0} if any(isinstance(tag.extras.get("acc"), Real) for tag in scored) else {}
    return [
        Answer(
            group.draw,
            group.data_source,
            score=worst if tag.error else tag.score,
            extras=wrong if tag.error else tag.extras,
            question=group.question,
        )
        for group in groups
        for tag in group.tags
    ]
