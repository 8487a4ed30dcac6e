"""`ToolProvider`, the interface between the tool loop and whatever runs the tools."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from verl_ext.compat.trl.environments import EnvironmentCopy
from verl_ext.compat.verl.keys import AGENT
from verl_ext.core.content import Parts
from verl_ext.core.images import Images
from verl_ext.core.outages import Failure
from verl_ext.core.redaction import redacted
from verl_ext.core.task import Task
from verl_ext.core.values import plain
from verl_ext.system.activity import bounded_waits
from verl_ext.user_code.tools import ToolDescription

Message = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CallTool:
    """A call of the model's that has passed the checks of its name and arguments."""

    name: str
    arguments: dict[str, Any]
    seed: int
    messages: list[Message]
    """The conversation so far. Only verl's tool classes get it, `tools_kwargs` and `images`."""
    tools_kwargs: dict[str, Any]
    images: Images = field(default_factory=dict)


@dataclass(frozen=True)
class ToolResult:
    """What a tool call gave: the text that the model reads, and a reward and metrics for the reward function."""

    text: str
    reward: float = 0.0
    metrics: dict[str, Any] = field(default_factory=dict)
    mistake: str | None = None
    """If the text is an error message, its kind, such as `wrong_arguments`."""
    as_list: list[Any] | None = None
    """The result, if the tool returned a list."""
    ends_episode: bool = False
    """True if the environment is done, so that the model gets no further turn."""
    parts: Parts = ()
    """If it has images, these and its texts. A model that reads images gets them in place of `text`."""
    needs_images: bool = False
    """True if `text` is no substitute for `parts`, so that the episode fails in a run that reads no images."""


@dataclass(frozen=True)
class Conclusion:
    """What the user's code, or a server, has to say about a finished episode."""

    extras: dict[str, Any] | None = None
    """The score and any further values, if it gave a score."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Entries to add to the reward's `extra_info`."""
    messages: list[Message] | None = None
    """The final `chat.messages` of an episode function."""
    answer: str | None = None
    """What an outside agent returned, which is scored in place of the last turn."""
    environment: EnvironmentCopy | None = None
    tool_lists: dict[str, list[Any]] = field(default_factory=dict)
    """The results that were lists, by the call's id."""
    program_timed_out: bool = False
    """True if a program that the user's code ran in the sandbox was stopped at its time limit."""


class ToolSession(ABC):
    """One provider's tools in one attempt at an episode.

    The tool loop opens it when it is first needed, and closes it however the attempt ends. A mistake of the model's is
    returned as a `ToolResult`. Anything else that goes wrong, a missed deadline included, is raised as a `Failure`.
    """

    @abstractmethod
    async def open(self) -> None:
        """Get what the calls need, such as a process or a connection. This may wait for one to be free."""

    async def reset(self) -> str | ToolResult | None:
        """Set the episode's problem up, and return what to add to the prompt: text, or a result if it has images.

        Only an environment is asked.
        """
        return None

    @abstractmethod
    async def call(self, call: CallTool) -> ToolResult: ...

    def can_repeat(self, call: CallTool) -> bool:
        """Say whether a call that has failed may be made again. If not, the whole episode is repeated."""
        return False

    async def conclude(self, messages: list[Message]) -> Conclusion:
        """Give the verdict on the finished episode. `messages` are those that followed the prompt."""
        return Conclusion()

    @abstractmethod
    async def close(self) -> None:
        """Release whatever `open` got, even if it did not finish. This must not raise or hang."""


class ToolProvider(ABC):
    """Offers tools to the model: it has their schemas, and makes a session that runs the calls of one episode.

    await provider.start()
    session = provider.session(task, seed, setup_seed)
    await session.open()
    result = await session.call(call)
    """

    tools: Sequence[ToolDescription] = ()
    is_environment = False
    """True if every episode begins with its `reset`, and it may give the score."""
    runs_row_tools = False
    """True if it has no `tools` of its own, and runs those whose schemas are in the task's row."""

    @abstractmethod
    async def start(self) -> None:
        """Get ready to make sessions. Each rollout worker calls this on its own copy."""

    @abstractmethod
    def session(self, task: Task, seed: int, setup_seed: int) -> ToolSession:
        """Return a session that is not yet open. Siblings share `setup_seed`, and differ in `seed`."""

    @abstractmethod
    async def close(self) -> None:
        """Release what the sessions have shared."""


class ToolServer(ToolProvider):
    """A provider that is the client of a server. The driver calls `discover`, and pickles it for the workers."""

    name: str
    """What messages call it, such as `The MCP server 'files'`."""

    @abstractmethod
    async def discover(self) -> None:
        """Ask the server for its `tools`. Raises a `Failure` or a `UserError` if it cannot be used."""

    def identity(self) -> Any:
        """Return, as JSON, what a resumed run must share besides the schemas. It holds no secret and no address."""
        return type(self).__name__


def server_tool(name: str, description: str | None, parameters: dict[str, Any]) -> ToolDescription:
    """Describe a server's tool. Some chat templates fail on a schema that has no description or no properties."""
    parameters = parameters | {"properties": parameters.get("properties") or {}}
    function = {"name": name, "description": description or name, "parameters": parameters}
    return ToolDescription(name, "server", {"type": "function", "function": function})


def checked_reward(reward: Any, who: str) -> float:
    """Return the reward that a server has sent, or raise a `Failure` if it is no finite number."""
    if not isinstance(reward, int | float) or not math.isfinite(reward):
        raise lasting_failure(f"{who} gave the reward {reward!r:.80}, which is no finite number.")
    return float(reward)


def scored(score: float, extras: dict[str, Any]) -> Conclusion:
    """Return the verdict of a server. As with a reward function's bare number, the score is also the accuracy."""
    return Conclusion(plain(extras) | {"score": score, "acc": score})


def lasting_failure(message: str) -> Failure:
    """Return a failure that running the episode again would only repeat."""
    return Failure(redacted(message), retryable=False, nondeterministic=False)


def timeout_failure(who: str, seconds: float) -> Failure:
    return Failure(f"{who} took more than {seconds:g} s ({AGENT}.timeout_s).", retryable=True)


def tool_error(name: str, problem: str) -> ToolResult:
    """Return the result that tells the model that a tool has raised an error."""
    return ToolResult(f"Error executing tool '{name}': {problem}", mistake="tool_error")


@asynccontextmanager
async def deadline(who: str, seconds: float) -> AsyncIterator[None]:
    """Raise a retryable `Failure` that names `who` if the block takes longer than `seconds`."""
    try:
        async with asyncio.timeout(seconds):
            with bounded_waits:
                yield
    except TimeoutError:
        raise timeout_failure(who, seconds) from None
