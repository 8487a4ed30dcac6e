"""The `ToolProvider` of a NeMo Gym resources server. It does what NeMo Gym's simple agent does.

An episode posts its row to `/seed_session`, each call to `/<tool name>`, and the row with all that was said to
`/verify`. A cookie tells the server which episode a request belongs to.
"""

import json
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from verl_ext.compat.nemo_gym import ORIGINAL_ROW, REQUEST, response_of
from verl_ext.compat.verl.keys import AGENT
from verl_ext.core.content import in_blocks, responses_block, with_data_urls
from verl_ext.core.errors import UserError
from verl_ext.core.outages import Failure
from verl_ext.core.redaction import redacted
from verl_ext.core.task import Task
from verl_ext.core.values import plain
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
)
from verl_ext.tools.http import base_url, client_session, requesting

if TYPE_CHECKING:
    import aiohttp

_OUTAGE_STATUSES = (408, 429, 502, 503, 504)
"""500 is not among them. The server gives it for any exception in a tool or a verifier, which an answer can cause."""
_FAILED_CONNECTION = re.compile(r'"(\w*Connect\w*|ServerDisconnected|ClientOS)Error\(')
"""The start of such a reply, which is the exception's `repr`, if the server could not reach another one."""
_TIME_WORDS = {"time", "timestamp", "runtime", "duration", "latency", "elapsed", "seconds", "sec", "s", "ms"}
_OUTAGE_KINDS = (
    *("transport_unreachable", "transport_peer_drop", "provider_unavailable", "provider_quota_exhausted"),
    *("judge_failed", "session_lost", "shutdown"),
)
"""The values of `failure_kind` for a service that was down. Others, such as a timeout, may be the answer's doing."""


class NemoGymServer(ToolServer):
    """The resources server at `url`, which runs the tools that each row lists, and scores the episode."""

    name = "The NeMo Gym server"
    is_environment = True
    runs_row_tools = True

    def __init__(self, url: str, timeout_s: float) -> None:
        self.url, self.timeout_s = base_url(url, f"{AGENT}.nemo_gym_url"), timeout_s

    async def discover(self) -> None:
        async with client_session(self.url) as http, requesting(self.name, self.timeout_s):
            response = await http.get(f"{self.url}/verify")  # It takes only POST, so a resources server answers 405.
            if response.status not in (404, 405):
                response.raise_for_status()
        if response.status == 404:
            raise UserError(
                f"{AGENT}.nemo_gym_url names a server that has no /verify. Give the address of a resources server, "
                "not of an agent or a model. Those that have /reset and /step in its place are not supported."
            )

    async def start(self) -> None:
        pass

    def session(self, task: Task, seed: int, setup_seed: int) -> ToolSession:
        return _NemoGymSession(self, task)

    async def close(self) -> None:
        pass


class _NemoGymSession(ToolSession):
    _http: "aiohttp.ClientSession"

    def __init__(self, server: NemoGymServer, task: Task) -> None:
        self._server = server
        if original := task.extra_info.get(ORIGINAL_ROW):
            self._row: dict[str, Any] = json.loads(original)
        else:  # a row in another format, whose columns the server gets as they are
            messages = in_blocks(task.messages, task.images, responses_block)
            self._row = plain(with_data_urls(task.row)) | {REQUEST: {"input": messages}}

    async def open(self) -> None:
        self._http = client_session(self._server.url)

    async def reset(self) -> None:
        await self._post_row("seed_session", self._row)

    async def call(self, call: CallTool) -> ToolResult:
        status, text = await self._post(call.name, call.arguments)
        return ToolResult(text, mistake="tool_error" if status >= 400 else None)

    async def conclude(self, messages: list[Message]) -> Conclusion:
        name = self._server.name
        verdict = await self._post_row("verify", self._row | {"response": response_of(self._row[REQUEST], messages)})
        if verdict.pop("mask_sample", False):
            kind, reason = verdict.get("failure_kind"), verdict.get("failure_reason")
            message = redacted(f"{name} could not score the episode ({kind}): {reason!s:.500}")
            raise Failure(message, retryable=True, outage=kind in _OUTAGE_KINDS)
        score = checked_reward(verdict.pop("reward", None), name)
        added = {key: value for key, value in verdict.items() if key not in self._row}  # The rest repeats the request.
        extras = added | (verdict.get("reward_components") or {})
        return scored(score, {key: value for key, value in extras.items() if _is_metric(key, value)})

    async def close(self) -> None:
        await self._http.close()

    async def _post_row(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        status, text = await self._post(path, body)
        if status < 400:
            with suppress(ValueError, TypeError):  # The reply is no JSON object.
                return dict(json.loads(text) or {})
        message = f"{self._server.name} failed in /{path}: {text:.1000}"
        if status < 500:
            raise lasting_failure(message)
        # An exception that recurs in every attempt is taken for the answer's doing, unless a connection failed.
        is_outage = bool(_FAILED_CONNECTION.match(text))
        raise Failure(redacted(message), retryable=True, nondeterministic=is_outage, outage=is_outage)

    async def _post(self, path: str, body: dict[str, Any]) -> tuple[int, str]:
        """Return the reply's status and text. An outage or a timeout is raised."""
        async with requesting(f"{self._server.name}'s /{path}", self._server.timeout_s):
            response = await self._http.post(f"{self._server.url}/{quote(path, safe='')}", json=body)
            if response.status in _OUTAGE_STATUSES:
                response.raise_for_status()
            return response.status, await response.text(errors="replace")


def _is_metric(name: str, value: Any) -> bool:
    """Say whether a field of the verdict is worth keeping. Times are not, since they differ from run to run."""
    return isinstance(value, int | float) and _TIME_WORDS.isdisjoint(re.split(r"[\W_]+", name.lower()))
