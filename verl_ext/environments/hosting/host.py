"""The user's side of an episode. It runs in a copy of the process that loaded the user's code, or on a thread."""

import inspect
import json
import logging
import os
from bdb import BdbQuit
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from verl_ext.compat.verl.names import AgentData
from verl_ext.core.errors import UserError
from verl_ext.core.outages import Failure, is_outage, is_transient, retry_after
from verl_ext.core.redaction import known_secrets
from verl_ext.core.seeding import Generators, derive_seed
from verl_ext.core.text import encodable
from verl_ext.core.values import as_extras, plain
from verl_ext.environments.hosting.chat import Chat
from verl_ext.environments.hosting.loading import Code, ForkableCode
from verl_ext.environments.hosting.requests import Conclude, Conclusion, Play, Reset, Result, Use
from verl_ext.processes.connection import Connection
from verl_ext.user_code import Reads, UserCode, describe, reads_by
from verl_ext.user_code.tools import RELEASING, Toolbox, accepted, releases

logger = logging.getLogger(__name__)


def preload(toolbox: Toolbox, function: UserCode | None) -> tuple[ForkableCode, Reads]:
    """Load the user's code in the fork server, and report which files it read."""
    for name in ("no_proxy", "NO_PROXY"):  # a proxy could not reach the policy's endpoint
        exempt = os.environ.get(name) or os.environ.get(name.swapcase())
        os.environ[name] = exempt if exempt == "*" else ",".join(filter(None, [exempt, "127.0.0.1"]))
    return ForkableCode(toolbox, function), reads_by([function, *toolbox.codes])


def load_in_fork(seed: int, setup_seed: int, preloaded: ForkableCode) -> "tuple[EpisodeHandler, None]":
    """Make the handler in an episode's fork."""
    code = preloaded.in_fork()
    # This seeds the tasks and threads that the user's code starts, and holds for the rest of the fork's life.
    Generators(derive_seed(setup_seed, "process")).__enter__()
    return EpisodeHandler(code, seed, setup_seed), None


@dataclass(frozen=True)
class _Raised:
    error: BaseException

    def failure(self, who: str) -> Failure:
        error, may_pass = self.error, is_transient(self.error)
        message = f"{who} failed:\n{describe(error)}"
        return Failure(message, may_pass, by_chance=may_pass, outage=is_outage(error), retry_after_s=retry_after(error))


def _started(function: Callable[[], Any], seed: int) -> Awaitable[Any]:
    """Call it now. What is returned gives its result, after awaiting it if it is async, or a `_Raised`."""
    generators = Generators(seed)
    try:
        with generators:
            output = function()
    except (Exception, SystemExit) as error:
        output = _Raised(error)

    async def result() -> Any:
        try:
            return await generators.awaiting(output) if inspect.isawaitable(output) else output
        except (Exception, SystemExit) as error:
            return _Raised(error)

    return result()


class EpisodeHandler:
    """Runs the user's tools, environment or episode function for one episode, as the rollout worker asks."""

    def __init__(self, code: Code, seed: int, setup_seed: int) -> None:
        self._code, self._seed, self._setup_seed = code, seed, setup_seed
        self._environment: Any = None
        self._extra_fields: dict[str, Any] = {}

    def begin(self, request: Reset | Use | Conclude | Play, owner: Connection) -> Awaitable[Any]:
        return _with_secrets(self._begin(request, owner))

    def close(self) -> Awaitable[None]:
        """Release the environment."""
        methods = {name: getattr(self._environment, name, None) for name in RELEASING}
        releasing = (method for name, method in methods.items() if method and releases(name, method))
        return _warn_if_raised(_started(next(releasing, lambda: None), derive_seed(self._seed, "release")))

    def _begin(self, request: Reset | Use | Conclude | Play, owner: Connection) -> Awaitable[Any]:
        match request:
            case Reset():
                return _finished(_started(partial(self._reset, request.row), self._setup_seed), _opening, "reset()")
            case Use():
                work = _started(partial(self._use, request), request.seed)
                return _finished(work, _result, f"The tool '{request.name}'", partial(_error_result, request.name))
            case Conclude():
                work = _started(getattr(self._environment, "get_reward", lambda: None), derive_seed(self._seed, "end"))
                return _finished(work, self._conclusion, "get_reward()")
            case Play():
                chat = Chat(list(request.task.messages), owner.request, request.base_url, request.api_key)
                assert self._code.function
                work = _started(partial(self._code.function, request.task, chat), self._setup_seed)
                return _finished(work, partial(self._conclusion, chat=chat), "The episode function")

    def _reset(self, row: dict[str, Any]) -> Any:
        assert self._code.environment
        self._environment = self._code.environment()
        if not (reset := getattr(self._environment, "reset", None)):
            return None
        seed = {"seed": self._setup_seed % 2**32} if "seed" in inspect.signature(reset).parameters else {}
        return reset(**seed | accepted(reset, row))

    def _use(self, use: Use) -> Any:
        tool = self._code.tools.get(use.name)
        if tool and tool.instance:
            return self._use_instance(tool.instance, use)
        function: Any = tool.function if tool else getattr(self._environment, use.name)
        try:
            inspect.signature(function).bind(**use.arguments)
        except TypeError as error:
            return Result(f"Error: wrong arguments for '{use.name}': {error}", mistake="wrong_arguments")
        return function(**use.arguments)

    async def _use_instance(self, tool: Any, use: Use) -> Any:
        own = (use.tools_kwargs.get(use.name) or {}).get("create_kwargs") or {}
        data = AgentData(use.messages, f"{self._seed:032x}", use.tools_kwargs, self._extra_fields)
        instance_id, _ = await Generators(self._setup_seed).awaiting(tool.create(create_kwargs=own))
        try:
            return await tool.execute(instance_id, use.arguments, agent_data=data)
        finally:
            await tool.release(instance_id)

    def _conclusion(self, score: Any, chat: Chat | None = None) -> Conclusion:
        facts = plain(self._extra_fields)
        if self._environment is not None:
            state = getattr(self._environment, "__dict__", {})
            facts["environment"] = {name: plain(own) for name, own in state.items() if name[0] != "_" and _is_json(own)}
        extras = None if score is None else as_extras(score)
        if extras and not isinstance(score, Mapping):
            extras["acc"] = extras["score"]  # as for a reward that returns a bare number
        return Conclusion(extras, facts, plain(chat.messages) if chat else None)


async def _with_secrets(work: Awaitable[Any]) -> tuple[Any, dict[str, str]]:
    """Add this process's secrets to a reply, because only it knows a key that the user's code loaded from `.env`."""
    try:
        result = await work
    except KeyboardInterrupt:
        result = Failure("The call was interrupted.", may_pass=True)
    return result, known_secrets()


async def _warn_if_raised(releasing: Awaitable[Any]) -> None:
    if isinstance(output := await releasing, _Raised):
        logger.warning("Releasing the environment failed:\n%s", describe(output.error))


async def _finished(
    work: Awaitable[Any], read: Callable[[Any], Any], who: str, tell: Callable[[BaseException], Result] | None = None
) -> Any:
    """`tell` turns an error that no retry would cure into something for the model to read."""
    if isinstance(output := await work, _Raised):
        if isinstance(output.error, BdbQuit):  # whoever leaves the debugger wants the run to end
            return UserError("The debugger was quit.")
        return tell(output.error) if tell and not is_transient(output.error) else output.failure(who)
    try:
        return read(output)
    except Exception as error:
        return Failure(f"{who} failed: {error}", may_pass=False, by_chance=False)


def _opening(text: Any) -> str | None:
    if not isinstance(text, str | None):
        raise ValueError(f"It returned {text!r:.200}. Return text for the prompt, or None.")
    return text and encodable(text)


def _result(output: Any) -> Result:
    if isinstance(output, Result):
        return output
    response: Any
    response, reward, metrics = (*output, None, None)[:3] if _has_reward(output) else (output, None, None)
    if type(response).__name__ == "ToolResponse":
        if response.image or response.video:
            raise ValueError("It returned an image or a video. Only text is supported.")
        response = response.text or ""
    text = json.dumps(plain(response), ensure_ascii=False) if isinstance(response, Mapping) else str(response)
    return Result(encodable(text), as_extras(reward or 0)["score"], plain(metrics or {}))


def _has_reward(output: Any) -> bool:
    """Whether it is verl's (response, reward, metrics), or the beginning of that."""
    if not isinstance(output, tuple) or not 1 <= len(output) <= 3:
        return False
    response, reward, metrics = (*output, None, None)[:3]
    is_response = isinstance(response, str | Mapping) or type(response).__name__ == "ToolResponse"
    return is_response and isinstance(reward, Real | None) and isinstance(metrics, Mapping | None)


def _error_result(name: str, error: BaseException) -> Result:
    text = str(error)
    return Result(encodable(f"Error executing tool '{name}': {text or type(error).__name__}"), mistake="tool_error")


def _is_json(value: Any) -> bool:
    with suppress(TypeError, ValueError, RecursionError):
        return bool(json.dumps(value))
    return False
