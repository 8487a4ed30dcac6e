"""The code scorer in a reward process, with the sandbox that the run's settings describe."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from verl_ext.config.schema import Reward
from verl_ext.core.errors import UserError
from verl_ext.core.task import Task
from verl_ext.rewards.code.scorer import score_task
from verl_ext.sandbox import Sandbox, SandboxError
from verl_ext.sandbox.choice import require_working


class CodeRunner:
    """Scores code: one answer at a time in a local sandbox, and several at once with a service."""

    def __init__(self, settings: Reward) -> None:
        self._settings = settings

    @cached_property
    def sandbox(self) -> Sandbox:
        return self._settings.sandbox_choice.open()

    def check_sandbox(self) -> Sandbox:
        """Return the sandbox, or raise `UserError` if it cannot run a program."""
        try:
            require_working(self.sandbox)
        except (SandboxError, OSError) as error:
            raise UserError(
                f"{self.sandbox.name} does not work: {error}. Start the service, or correct reward.sandbox_fusion.url."
            ) from None
        return self.sandbox

    def score(self, task: Task, response: str) -> dict[str, Any] | Awaitable[dict[str, Any]]:
        if self._settings.sandbox_fusion.url:
            return self._score_on_thread(task, response)
        return score_task(self.sandbox, task, response)

    async def _score_on_thread(self, task: Task, response: str) -> dict[str, Any]:
        return await asyncio.wrap_future(self._threads.submit(score_task, self.sandbox, task, response))

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._settings.requests_per_process, "sandbox")
