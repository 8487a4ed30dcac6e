"""The `ToolProvider` of the user's Python code: functions, verl's tool classes, and an environment class."""

from dataclasses import replace

from verl_ext.config.settings import AgentSettings
from verl_ext.core.task import Task
from verl_ext.data.routing import ENVIRONMENT, chosen_environment
from verl_ext.environments.hosting.requests import Conclude, CopyEnvironment, Reset
from verl_ext.environments.hosting.sessions import EpisodeProcessPool, Session
from verl_ext.tools.base import CallTool, Conclusion, Message, ToolProvider, ToolResult, ToolSession


class PythonTools(ToolProvider):
    """Runs an episode's calls in a process of its own, which is forked from one that has loaded the user's code."""

    def __init__(self, settings: AgentSettings) -> None:
        self.tools = [tool for tool in settings.tools if tool.kind != "server"]
        self.is_environment = settings.toolbox.environment is not None
        self._settings = settings
        self._processes = EpisodeProcessPool(settings)

    async def start(self) -> None:
        await self._processes.start()

    def session(self, task: Task, seed: int, setup_seed: int) -> ToolSession:
        return _PythonSession(Session(self._processes, seed, setup_seed), task, self._settings)

    async def close(self) -> None:
        await self._processes.close()


class _PythonSession(ToolSession):
    def __init__(self, process: Session, task: Task, settings: AgentSettings) -> None:
        self._process, self._task, self._settings = process, task, settings

    async def open(self) -> None:
        await self._process.open()

    async def reset(self) -> str | ToolResult | None:
        row, name = self._task.row, chosen_environment(self._task.extra_info, self._settings.prompts.routing)
        if name is not None:  # As in TRL, the column that chooses it is not passed on.
            row = {column: value for column, value in row.items() if column != ENVIRONMENT}
        return await self._process.call(Reset(row, name), "reset()")

    async def call(self, call: CallTool) -> ToolResult:
        return await self._process.call(call, f"The tool '{call.name}'")

    def can_repeat(self, call: CallTool) -> bool:
        is_method = any(tool.name == call.name and tool.kind == "method" for tool in self._settings.tools)
        return self._process.is_intact and not is_method  # A method may have half changed its object.

    async def conclude(self, messages: list[Message]) -> Conclusion:
        conclusion = await self._process.call(Conclude(), "get_reward()")
        if not self._settings.copies_environment:
            return conclusion
        return replace(conclusion, environment=await self._process.call(CopyEnvironment(), "Copying the environment"))

    async def close(self) -> None:
        self._process.close()
