"""Reading the JSON file that lists MCP servers, in the form that Claude Desktop, Cursor and VS Code use."""

import hashlib
import json
import logging
import os
import re
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from verl_ext.core.errors import UserError
from verl_ext.core.redaction import HIDDEN, SHORTEST_SECRET, remember, secrets_in_urls, variable_reference

logger = logging.getLogger(__name__)
_VARIABLE = re.compile(r"\$\{(?:(?:oc\.)?env:)?(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")
"""Matches `${KEY}`, `${KEY:-default}`, `${env:KEY}` and `${oc.env:KEY}`."""
_SECRET_NAME = re.compile(
    r"(key|token|secret|passw(or)?d|credentials?|auth(orization)?|cookie|(^|[_-])(pass|pat))$", re.IGNORECASE
)
"""Matches `BRAVE_API_KEY`, `Authorization`, `--access-token` and `DB_PASS`, but not `MAX_TOKENS` or `KEY_FILE`."""
_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
_EXAMPLE = '{"mcpServers": {"NAME": {"command": "python", "args": ["server.py"]}, "OTHER": {"url": "https://…/mcp"}}}'


class _Entry(BaseModel):
    """One server as the file has it. Clients differ in how they spell some of the keys."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    type: Literal["stdio", "sse", "http", "streamable-http", "streamable_http", "streamableHttp"] | None = Field(
        None, validation_alias=AliasChoices("type", "transport")
    )
    command: str = ""
    args: list[str] | None = None
    env: dict[str, str] | None = None
    cwd: str | None = None
    url: str = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class ServerEntry:
    """How to reach one server: by starting its `command`, or at its `url`. Its variables have been filled in."""

    name: str
    transport: Literal["stdio", "http", "sse"]
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    secrets: frozenset[str] = frozenset()
    """The keys and passwords among these values. The model must not read them, even if the server repeats them."""
    identity: Any = None
    """The arguments and variables as the file has them, without secrets, and with a digest in place of a script."""

    @property
    def label(self) -> str:
        return f"The MCP server '{self.name}'"


def without(secrets: frozenset[str], text: str) -> str:
    """Hide the secrets in a text. The longest go first, since one may hold another."""
    for secret in sorted(secrets, key=lambda secret: (-len(secret), secret)):
        text = text.replace(secret, HIDDEN)
    return text


def read_mcp_config(path: str) -> list[ServerEntry]:
    """Read and check the file. From then on, no message or dump shows its secrets or the variables that it names."""
    file = Path(path).expanduser().absolute()
    try:
        content = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the MCP config {file}: {error}. It should hold JSON like {_EXAMPLE}") from None
    servers = content.get("mcpServers", content.get("servers")) if isinstance(content, dict) else None
    if not isinstance(servers, dict) or not all(isinstance(entry, dict) for entry in servers.values()):
        raise UserError(f"{file} lists no MCP servers. It should hold JSON like {_EXAMPLE}")
    entries = []
    for name, fields in servers.items():
        is_disabled, is_enabled = fields.pop("disabled", False), fields.pop("enabled", True)
        if is_enabled and not is_disabled:
            entries.append(_server_entry(name, fields, file))
    if not entries:
        raise UserError(f"{file} has no server that is enabled. Add one, as in {_EXAMPLE}")
    return entries


def _server_entry(name: str, fields: dict[str, Any], file: Path) -> ServerEntry:
    where = f"{file}, server '{name}'"
    variables: dict[str, str] = {}
    written = _checked(fields, where)
    entry = _checked(_filled_in(written.model_dump(include=set(_Entry.model_fields)), variables, where), where)
    secrets = _secrets_of(entry, variables)
    remember(dict.fromkeys(secrets, HIDDEN) | {value: variable_reference(key) for key, value in variables.items()})
    if bool(entry.command) == bool(entry.url) or (entry.type and (entry.type == "stdio") != bool(entry.command)):
        raise UserError(f"{where}: give either a `command`, for the type stdio, or a `url`, for http and sse.")
    other_keys = ("headers",) if entry.command else ("args", "env", "cwd")
    if unused := [*(written.model_extra or ()), *(key for key in other_keys if getattr(entry, key))]:
        logger.warning("%s: these keys have no effect: %s.", where, ", ".join(unused))
    if entry.url:
        if not entry.url.startswith(("http://", "https://")):
            raise UserError(f"{where}: the url must begin with http:// or https://.")
        is_sse = entry.type == "sse" or (not entry.type and entry.url.partition("?")[0].rstrip("/").endswith("/sse"))
        return ServerEntry(
            name=name,
            transport="sse" if is_sse else "http",
            url=entry.url,
            headers=entry.headers or {},
            secrets=secrets,
        )
    command = [entry.command, *(entry.args or [])]
    folder = _working_folder(entry.cwd, command, file)
    if not folder.is_dir():
        raise UserError(f"{where}: its cwd, {folder}, is no folder. Check the path.")
    arguments = [
        _script_digest(folder, filled) or without(secrets, argument)
        for argument, filled in zip(written.args or [], command[1:], strict=True)
    ]
    return ServerEntry(
        name=name,
        transport="stdio",
        command=command,
        # `python` and the commands of installed packages are then those of this run, as in an activated environment.
        env={"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])} | (entry.env or {}),
        cwd=str(folder),
        secrets=secrets,
        identity=[arguments, {key: _unless_secret(key, value, secrets) for key, value in (written.env or {}).items()}],
    )


def _checked(fields: dict[str, Any], where: str) -> _Entry:
    try:
        return _Entry.model_validate(fields)
    except ValidationError as error:  # Its own message would quote the value, which may be a secret.
        problem = error.errors()[0]
        raise UserError(f"{where}, key {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None


def _filled_in(value: Any, variables: dict[str, str], where: str) -> Any:
    """Replace the references to environment variables in a JSON value, and add those that are set to `variables`."""

    def text_of(reference: re.Match[str]) -> str:
        name = reference["name"]
        if os.environ.get(name):
            return variables.setdefault(name, os.environ[name])
        if reference["default"] is None and name not in os.environ:
            raise UserError(f"{where} uses the variable {name}, which is not set. Set it, or write ${{{name}:-TEXT}}.")
        return reference["default"] or ""

    if isinstance(value, dict):
        return {key: _filled_in(item, variables, where) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled_in(item, variables, where) for item in value]
    return _VARIABLE.sub(text_of, value) if isinstance(value, str) else value


def _secrets_of(entry: _Entry, variables: dict[str, str]) -> frozenset[str]:
    """Return the values whose names mark them as secrets, and the logins and keys in URLs."""
    arguments, env = entry.args or [], entry.env or {}
    named = [*env.items(), *(entry.headers or {}).items(), *variables.items()]
    named += [(option, value) for option, value in pairwise(arguments) if option.startswith("-")]  # --api-key abc
    for argument in arguments:  # `--api-key=abc`, `API_KEY=abc` and `Authorization: Bearer abc`
        if pair := re.fullmatch(r"([\w-]+)[=:]\s*(.+)", argument):
            named.append((pair[1], pair[2]))
    found = [value for name, value in named if _SECRET_NAME.search(name) and not value.startswith("--")]
    found += [value.partition(" ")[2] for value in found]  # the `abc` of `Bearer abc`
    found += [secret for text in (entry.url, *arguments, *env.values()) for secret in secrets_in_urls(text)]
    return frozenset(secret for secret in found if len(secret) >= SHORTEST_SECRET)


def _unless_secret(name: str, value: str, secrets: frozenset[str]) -> str:
    return HIDDEN if _SECRET_NAME.search(name) else without(secrets, value)


def _working_folder(cwd: str | None, command: list[str], file: Path) -> Path:
    """Return where a server starts: in its `cwd`, else here, unless its script is found only beside the config."""
    if cwd:
        folder = Path(cwd).expanduser()
        return folder.absolute() if folder.is_dir() else file.parent / folder
    is_here = any(_script_digest(Path.cwd(), part) for part in command)
    is_beside_config = any(_script_digest(file.parent, part) for part in command)
    return file.parent if is_beside_config and not is_here else Path.cwd()


def _script_digest(folder: Path, argument: str) -> str | None:
    """Return a digest of the script that an argument names, or None if it names none."""
    if argument.endswith(_SCRIPT_SUFFIXES) and (folder / argument).is_file():
        return hashlib.sha256((folder / argument).read_bytes()).hexdigest()
    return None
