"""The `ToolProvider` of an OpenEnv server. Each episode has an instance of the environment, and earns its rewards.

An environment that has tools offers those. Any other offers one tool, `step`, whose arguments are its action.
"""

import asyncio
import json
import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from verl_ext.compat.verl.keys import AGENT
from verl_ext.core.content import with_data_urls
from verl_ext.core.errors import UserError
from verl_ext.core.outages import Failure
from verl_ext.core.task import Task
from verl_ext.core.text import encodable
from verl_ext.core.values import plain
from verl_ext.system.activity import bounded_waits, session_waits
from verl_ext.tools.base import (
    CallTool,
    Conclusion,
    Message,
    ToolResult,
    ToolServer,
    ToolSession,
    checked_reward,
    lasting_failure,
    scored,
    server_tool,
    tool_error,
)
from verl_ext.tools.http import base_url, client_session, requesting
from verl_ext.tools.openenv.capacity import Capacity
from verl_ext.tools.openenv.socket import EnvironmentSocket, ServerError
from verl_ext.tools.results import parts_of_mcp_blocks, parts_of_observation

logger = logging.getLogger(__name__)
_POLL_S = 0.1
_START_PATIENCE_S = 10.0
_PATIENCE_IN_DEADLINES = 10
"""During a run, a session waits for so many times `agent.timeout_s` while other clients fill the server."""
_TRAINERS_COLUMNS = ("prompt", "data_source", "reward_model", "extra_info", "agent_name", "tools")
"""The columns of a row that are not passed to `reset`."""


class OpenEnvServer(ToolServer):
    """The environment of the server at `url`, which `workers` rollout workers share."""

    name = "The OpenEnv server"
    is_environment = True
    has_own_tools = False
    capacity: Capacity

    def __init__(self, url: str, timeout_s: float, workers: int) -> None:
        self._url = base_url(url, f"{AGENT}.openenv_url").removesuffix("/ws")
        self.timeout_s, self._workers = timeout_s, workers
        self._has_warned = False
        self._cleanup = ExitStack()

    async def discover(self) -> None:
        async with client_session(self._url) as http, requesting(self.name, self.timeout_s):
            response = await http.get(f"{self._url}/schema", raise_for_status=True)
            schemas = await response.json()
        if not isinstance(schemas, dict) or not isinstance(action := schemas.get("action"), dict):
            raise UserError(f"{AGENT}.openenv_url names no OpenEnv server: its /schema describes no action.")
        fields = {name: field for name, field in action.get("properties", {}).items() if name != "metadata"}
        socket = await self.connect(Capacity(self._workers), _START_PATIENCE_S)
        try:
            listed = await _listed_tools(socket) if not fields or "tool_name" in fields else []
        finally:
            await socket.close()
        self.has_own_tools = bool(listed)
        self.tools = [server_tool(tool["name"], tool["description"], tool["input_schema"]) for tool in listed]
        if not listed:
            description = action.pop("description", "Act in the environment.")
            self.tools = [server_tool("step", description, action | {"properties": fields})]

    async def start(self) -> None:
        self.capacity = Capacity(self._workers)
        if self._workers > 1:  # another worker may be waiting for one of this one's sessions, and cannot say so
            self._cleanup.enter_context(session_waits)

    def session(self, task: Task, seed: int, setup_seed: int) -> ToolSession:
        return _OpenEnvSession(self, task, seed, setup_seed)

    async def close(self) -> None:
        self._cleanup.close()

    async def connect(self, capacity: Capacity, patience_s: float) -> EnvironmentSocket:
        """Return an open session, which holds a place in `capacity`. A server that stays full is an outage."""
        while True:
            with session_waits:
                await capacity.acquire()
            try:
                if socket := await self._wait_for_place(capacity, patience_s):
                    return socket
            except BaseException:
                capacity.release()
                raise
            capacity.release()

    async def _wait_for_place(self, capacity: Capacity, patience_s: float) -> EnvironmentSocket | None:
        """Try until other clients leave a place. Return None if this worker turns out to have more than its share."""
        began = time.monotonic()
        if capacity.is_contested:  # Otherwise the worker that has just freed the place would always get it again.
            await asyncio.sleep(_POLL_S)
        while not (socket := await self._socket_unless_full(capacity)) and not capacity.is_exceeded:
            self._check_wait(time.monotonic() - began, patience_s)
            with bounded_waits, session_waits:
                await asyncio.sleep(_POLL_S)
        return socket

    async def _socket_unless_full(self, capacity: Capacity) -> EnvironmentSocket | None:
        socket = EnvironmentSocket(self._url, self.name, self.timeout_s)
        try:
            await socket.open()
        except BaseException as error:
            await socket.close()
            if not isinstance(error, ServerError):
                raise
            if error.code != "CAPACITY_REACHED":
                raise Failure(f"{self.name} cannot make an environment: {error}", retryable=True) from None
            capacity.note_refused(int(error.details.get("max_sessions") or 1))
            return None
        capacity.note_accepted()
        return socket

    def _check_wait(self, waited_s: float, patience_s: float) -> None:
        message = (
            f"{self.name} has had no free session for {waited_s:.0f} s. End its other clients, or raise its "
            "max_concurrent_envs."
        )
        if waited_s > patience_s:
            raise Failure(message, retryable=True, outage=True)
        if waited_s > self.timeout_s and not self._has_warned:
            self._has_warned = True
            logger.warning("%s", message)


class _OpenEnvSession(ToolSession):
    def __init__(self, server: OpenEnvServer, task: Task, seed: int, setup_seed: int) -> None:
        self._server, self._task, self._seed, self._setup_seed = server, task, seed, setup_seed
        self._socket: EnvironmentSocket | None = None
        self._rewards: list[float] = []
        self._is_done = False

    async def open(self) -> None:
        server = self._server
        self._socket = await server.connect(server.capacity, _PATIENCE_IN_DEADLINES * server.timeout_s)

    async def reset(self) -> str | ToolResult | None:
        assert self._socket
        # Without an id the server would draw one at random, and it might show in an observation.
        arguments: dict[str, Any] = {"seed": self._setup_seed % 2**32, "episode_id": f"{self._seed:016x}"}
        for name, value in plain(with_data_urls(self._task.row)).items():
            if value is not None and name not in _TRAINERS_COLUMNS:
                arguments[name] = int(value) if name == "seed" and str(value).isdecimal() else value  # CSV has text.
        try:
            observation = (await self._socket.request("reset", arguments)).get("observation", {})
        except ServerError as error:
            raise lasting_failure(f"{self._server.name} failed in reset: {error}") from None
        shown = await asyncio.to_thread(_observed, observation)  # Compressing rows of pixels takes a while.
        if shown.parts:
            return ToolResult(f"\n\n{shown.text}", parts=("\n\n", *shown.parts))
        return f"\n\n{shown.text}" if shown.text else None

    async def call(self, call: CallTool) -> ToolResult:
        assert self._socket
        if self._is_done:  # an earlier call of this turn
            return ToolResult("The episode is over.", ends_episode=True)
        action = call.arguments
        if self._server.has_own_tools:
            action = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
        try:
            step = await self._socket.request("step", action)
        except ServerError as error:
            return self._refusal(call, error)
        reward = checked_reward(step.get("reward") or 0.0, self._server.name)
        self._rewards.append(reward)
        self._is_done = bool(step.get("done"))
        result = await asyncio.to_thread(_result, call, step.get("observation", {}))
        return replace(result, reward=reward, ends_episode=self._is_done)

    async def conclude(self, messages: list[Message]) -> Conclusion:
        return scored(sum(self._rewards, 0.0), {"done": self._is_done})

    async def close(self) -> None:
        if self._socket:
            try:
                await self._socket.close()
            finally:
                self._server.capacity.release()

    def _refusal(self, call: CallTool, error: ServerError) -> ToolResult:
        if error.code == "VALIDATION_ERROR":
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.details.get("errors", [])]
            text = f"Error: wrong arguments for '{call.name}': {'; '.join(problems) or error}."
            return ToolResult(encodable(text), mistake="wrong_arguments")
        if error.code == "SESSION_ERROR":  # The server has ended the session.
            raise lasting_failure(f"{self._server.name} failed on the tool '{call.name}': {error}")
        return tool_error(call.name, encodable(str(error)))


async def _listed_tools(socket: EnvironmentSocket) -> list[dict[str, Any]]:
    """Return the environment's own tools, or none if it does not know the action that lists them."""
    try:
        observation = (await socket.request("step", {"type": "list_tools"}))["observation"]
    except ServerError:
        return []
    return sorted(observation.get("tools") or [], key=lambda tool: tool["name"])


def _result(call: CallTool, observation: dict[str, Any]) -> ToolResult:
    """Return what the model reads of a step. A tool's observation wraps MCP's result, or an error."""
    if not observation.keys() >= {"tool_name", "result"}:
        return _observed(observation)
    if error := observation.get("error"):
        return tool_error(call.name, encodable(error["message"]))
    result = observation["result"]
    if isinstance(result, dict) and isinstance(blocks := result.get("content"), list):
        texts = [block.get("text", f"[{block.get('type')} that cannot be shown]") for block in blocks]
        return ToolResult(_as_text("\n".join(texts)), parts=parts_of_mcp_blocks(blocks, texts))
    return ToolResult(_as_text(result), parts=parts_of_observation(result))


def _observed(observation: dict[str, Any]) -> ToolResult:
    """Return an observation as JSON, or as it is if it is one text or one image in base64.

    `metadata` is meant for the trainer, and may hold the answer. It is shown only if there is no other field.
    """
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    fields = fields or observation.get("metadata") or {}
    values = list(fields.values())
    if not values:
        return ToolResult("")
    shown = values[0] if len(values) == 1 and isinstance(values[0], str) else fields
    return ToolResult(_as_text(shown), parts=parts_of_observation(shown))


def _as_text(value: Any) -> str:
    return encodable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
