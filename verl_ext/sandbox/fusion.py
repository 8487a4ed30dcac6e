"""The client of a Sandbox Fusion service (github.com/bytedance/SandboxFusion), which verl also uses."""

import base64
import json
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen

from verl_ext.core.errors import UserError
from verl_ext.sandbox.base import MIB, Limits, ProgramResult, SandboxError, encoded
from verl_ext.sandbox.timeouts import note_timeout

_REPLY_SLACK_S = 30.0
"""How much longer than the program the service may take, as when the request waits in its queue."""
_MAX_JSON_BYTES_PER_BYTE = 6
"""JSON writes a control character as `\\u0001`."""


class SandboxFusion:
    """A `Sandbox` that posts each program to a service. What the program can reach there is up to the service.

    A failed connection or an HTTP error is raised as it is, so that the caller can tell an outage by `is_outage`.
    """

    name = "Sandbox Fusion"

    def __init__(self, url: str, limits: Limits) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UserError("Write the address of Sandbox Fusion as http://HOST:PORT/run_code.")
        self._limits = limits
        self._headers = {"Content-Type": "application/json"}
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        path = parts.path if parts.path.strip("/") else "/run_code"
        self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path).geturl()

    def run(self, code: str, stdin: str = "") -> ProgramResult:
        max_bytes = self._limits.max_output_mb * MIB
        longest_reply = 2 * max_bytes * _MAX_JSON_BYTES_PER_BYTE + MIB
        with urlopen(self._request(code, stdin), timeout=self._limits.timeout_s + _REPLY_SLACK_S) as response:
            body = response.read(longest_reply)
        if len(body) == longest_reply:
            return ProgramResult("", "", None, "output")
        run = _run_result(body)
        stdout, stderr = run.get("stdout") or "", run.get("stderr") or ""
        if max(len(stdout), len(stderr)) > max_bytes:
            return ProgramResult(stdout[:max_bytes], stderr[:max_bytes], None, "output")
        if run["status"] == "TimeLimitExceeded":
            note_timeout()
            return ProgramResult(stdout, stderr, None, "time")
        return ProgramResult(stdout, stderr, run.get("return_code"))

    def _request(self, code: str, stdin: str) -> Request:
        fields = {
            "language": "python",
            # A lone surrogate could make the server answer 500, which would count as an outage.
            "code": encoded(code).decode(),
            "stdin": encoded(stdin).decode(),
            "compile_timeout": self._limits.timeout_s,
            "run_timeout": self._limits.timeout_s,
            "memory_limit_MB": self._limits.memory_limit_mb,
            "files": {},
            "fetch_files": [],
        }
        return Request(self._url, json.dumps(fields).encode(), self._headers)


def _run_result(body: bytes) -> dict[str, Any]:
    """Return the reply's `run_result`. A program can cause the service's own errors, so they count as no outage."""
    try:
        reply = json.loads(body)
        if (run := reply.get("run_result")) and run["status"] in ("Finished", "TimeLimitExceeded"):
            return run
        raise SandboxError(f"Sandbox Fusion answered {reply['status']}: {str(reply.get('message'))[:300]}")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise SandboxError(f"The reply is not Sandbox Fusion's: {body[:100]!r}") from None
