"""All the tools of a run, whichever providers they come from, and their sessions in one episode.

An episode first waits for one of `max_processes` places, which it keeps until all its sessions are closed. One place
covers all providers, so two episodes never wait for each other's. Each call then waits for one of `max_concurrency`.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from verl_ext.config.settings import AgentSettings
from verl_ext.core.outages import Failure, pause_before
from verl_ext.core.redaction import without_known_secrets
from verl_ext.core.task import Task
from verl_ext.data.routing import tool_name
from verl_ext.environments.hosting.provider import PythonTools
from verl_ext.environments.hosting.sessions import allow_open_files
from verl_ext.system.activity import session_waits
from verl_ext.tools.base import CallTool, Conclusion, Message, ToolProvider, ToolResult, ToolSession


class Providers:
    """The tool providers of a rollout worker, and the limits that its episodes share."""

    def __init__(self, settings: AgentSettings) -> None:
        allow_open_files(settings)
        python = [PythonTools(settings)] if settings.toolbox.codes else []
        self.all: Sequence[ToolProvider] = [*python, *settings.servers]
        self.environment = next((provider for provider in self.all if provider.is_environment), None)
        """The provider that sets each episode up, if any. The config's rules allow only one."""
        self.max_retries = settings.max_retries
        self.episode_slots = asyncio.Semaphore(settings.max_processes)
        self.call_slots = asyncio.Semaphore(settings.max_concurrency)
        self.closing: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        for provider in self.all:
            await provider.start()

    def for_episode(self, task: Task, seed: int, setup_seed: int) -> "EpisodeTools":
        return EpisodeTools(self, task, seed, setup_seed)

    async def close(self) -> None:
        if self.closing:
            await asyncio.wait(self.closing)
        for provider in self.all:
            await provider.close()


class EpisodeTools:
    """The tools in one attempt at an episode. A provider's session is opened when the episode first needs it."""

    def __init__(self, providers: Providers, task: Task, seed: int, setup_seed: int) -> None:
        self._providers, self._task, self._seeds = providers, task, (seed, setup_seed)
        self._sessions: dict[ToolProvider, ToolSession] = {}
        self._owners: dict[str, ToolProvider] = {}
        self.kinds: dict[str, str] = {}
        """The tools that can be run, each with the `kind` of its `ToolDescription`."""
        for provider in providers.all:
            kinds: dict[str, str] = {tool.name: tool.kind for tool in provider.tools}
            if provider.runs_row_tools:
                kinds = dict.fromkeys(map(tool_name, task.tools), "server")
            self.kinds |= kinds
            self._owners |= dict.fromkeys(kinds, provider)
        self.retries = 0
        """How many calls were repeated."""
        self.seconds = 0.0
        """The time spent waiting for tools."""

    async def reset(self) -> str | ToolResult | None:
        """Set the environment up, if there is one, and return what it adds to the prompt."""
        if not (environment := self._providers.environment):
            return None
        session = await self._open(environment)
        async with self._running():
            return await session.reset()

    async def prepare(self, name: str) -> None:
        """Open the session that a tool needs. This must come before `call`, and not run beside another."""
        await self._open(self._owners[name])

    async def call(self, call: CallTool) -> ToolResult:
        """Run one call, and repeat it after a retryable failure.

        If the session cannot repeat it, the failure is raised instead, so that the whole episode is repeated.
        """
        session = self._sessions[self._owners[call.name]]
        attempt = 0
        while True:
            try:
                async with self._running():
                    result = await session.call(call)
                if not result.mistake:
                    return result
                text, *parts = without_known_secrets([result.text, *result.parts])
                return replace(result, text=text, parts=tuple(parts))
            except Failure as failure:
                if not (failure.retryable and session.can_repeat(call)):
                    raise
                if attempt == self._providers.max_retries:
                    raise replace(failure, retryable=False) from None
                attempt += 1
                self.retries += 1
                await asyncio.sleep(pause_before(attempt, failure.retry_after_s))

    async def conclude(self, messages: list[Message]) -> Conclusion:
        """Return the verdicts of the open sessions, as one. `messages` are those that followed the prompt."""
        verdict = Conclusion()
        for provider in (provider for provider in self._providers.all if provider in self._sessions):
            async with self._running():
                conclusion = await self._sessions[provider].conclude(messages)
            verdict = replace(
                conclusion if provider.is_environment else verdict,
                facts=verdict.facts | conclusion.facts,
                program_timed_out=verdict.program_timed_out or conclusion.program_timed_out,
            )
        return verdict

    def close(self) -> None:
        """Close the sessions, without waiting for them."""
        if self._sessions:
            providers = self._providers
            closing = asyncio.create_task(self._close_sessions())
            providers.closing.add(closing)
            closing.add_done_callback(providers.closing.discard)

    async def _close_sessions(self) -> None:
        try:
            await asyncio.gather(*(session.close() for session in self._sessions.values()))
        finally:
            self._providers.episode_slots.release()

    async def _open(self, provider: ToolProvider) -> ToolSession:
        if provider not in self._sessions:
            session = provider.session(self._task, *self._seeds)
            if not self._sessions:
                with session_waits:
                    await self._providers.episode_slots.acquire()
            self._sessions[provider] = session
            await session.open()
        return self._sessions[provider]

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        """Take a slot for a call, and count the time in it."""
        async with self._providers.call_slots:
            began = time.monotonic()
            try:
                yield
            finally:
                self.seconds += time.monotonic() - began
