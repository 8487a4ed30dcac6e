"""Loading the user's code once, so that it works in each episode's fork as if it had been imported there.

Open files survive a fork (see `processes/open_files.py`), but threads, sockets and pipes do not. So code that keeps
one of those from its import is imported again in each fork.
"""

import builtins
import functools
import gc
import inspect
import io
import logging
import os
import pickle
import sqlite3
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from verl_ext.compat.verl.names import FUNCTION_TOOL_REGISTRY
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import Generators
from verl_ext.environments.hosting.outside_agent import load_episode_function
from verl_ext.processes.open_files import OutputFiles, find_instances, open_descriptors, opened_since
from verl_ext.user_code import UserCode, UserFile
from verl_ext.user_code.files import PACKAGE_SCHEME, forget_modules
from verl_ext.user_code.tools import Tool, Toolbox, environment_factories

logger = logging.getLogger(__name__)
_SQLITE_WAIT_MS = 24 * 3600 * 1000
"""How long an episode waits for another's write to a database. In practice the call's deadline ends it first."""


@dataclass(frozen=True)
class AgentCode:
    """The user's tools, environment and episode function, ready to be called."""

    tools: dict[str, Tool]
    environments: dict[str | None, Callable[[], Any]]
    function: Callable[..., Any] | None

    @classmethod
    def load(cls, toolbox: Toolbox, function: UserCode | None) -> "AgentCode":
        with Generators(0):  # for the random numbers that a user's file takes while it loads
            tools = {tool.name: tool for tool in toolbox.load()}
            environments = environment_factories(toolbox.environment)
            code = cls(tools, environments, load_episode_function(function) if function else None)
        try:
            inspect.signature(code.function or (lambda task, chat: None)).bind("task", "chat")
        except TypeError:
            raise UserError(
                f"The episode function {function} must take two arguments, as in play(task, chat). An outside agent "
                "takes one that is named question, prompt, query or messages."
            ) from None
        return code


class ForkableCode:
    """The user's code, loaded in the fork server. Each fork gets a usable copy from `in_fork`."""

    def __init__(self, toolbox: Toolbox, function: UserCode | None) -> None:
        self._pickled = pickle.dumps((toolbox, function))
        """Each load unpickles its own copy, so that it starts from objects that have loaded nothing."""
        self._modules = set(sys.modules)
        before = open_descriptors()
        files = [function, *toolbox.codes]
        self._packages = {file.path.removeprefix(PACKAGE_SCHEME) for file in files if isinstance(file, UserFile)}
        self._logs: set[str] = set()
        self._imports_again = False
        # A leftover thread or socket may belong to a library that set itself up once, as for a download. Only one that
        # a second import leaves as well belongs to the user's code.
        if self._load():
            with suppress(UserError):  # Some code cannot be imported twice, as when it listens on a fixed port.
                self._imports_again = self._load()
        if self._imports_again:
            logger.warning(
                "Your code keeps a thread, a connection or a subprocess from its import, so each episode imports it "
                "again. Opening that inside the call would be quicker."
            )
        _refuse_what_no_fork_can_use(self._output)
        if opened_since(before):
            _prepare_databases_for_forks()

    def in_fork(self) -> AgentCode:
        if self._imports_again:
            self._load()
        return self._code

    def _load(self) -> bool:
        """Import the code afresh. Return whether that left something, such as a thread, that a fork cannot share."""
        forget_modules(self._modules, self._packages)
        FUNCTION_TOOL_REGISTRY.clear()
        before, threads_before = open_descriptors(), set(threading.enumerate())
        self._output = OutputFiles()
        with _appending_to(self._logs):
            self._code = AgentCode.load(*pickle.loads(self._pickled))
        if opened_since(before):
            gc.collect()  # This closes the files that nothing refers to any more.
        left_open = opened_since(before)
        self._logs.update(self._output.make_appending())
        has_left_threads = bool(set(threading.enumerate()) - threads_before)
        return has_left_threads or not all(map(_can_be_detached, left_open.values()))


def load_for_threads(toolbox: Toolbox, function: UserCode | None) -> AgentCode:
    """Load the code into this process, for `agent.in_process`.

    Each episode then runs on a thread of its own, one call at a time. So SQLite connections that the import opens are
    told to accept other threads.
    """
    connect = sqlite3.connect
    sqlite3.connect = lambda *args, **kwargs: connect(*args, **kwargs | {"check_same_thread": False})
    try:
        return AgentCode.load(toolbox, function)
    finally:
        sqlite3.connect = connect


def _prepare_databases_for_forks() -> None:
    for connection in find_instances(sqlite3.Connection):
        with suppress(sqlite3.Error):  # It is closed, or belongs to another thread.
            connection.commit()  # Otherwise each fork would finish the same transaction.
            connection.execute(f"PRAGMA busy_timeout = {_SQLITE_WAIT_MS}")


def _can_be_detached(status: os.stat_result) -> bool:
    """Return whether a fork can use this open file without disturbing the other forks."""
    is_folder_or_device = stat.S_ISDIR(status.st_mode) or stat.S_ISCHR(status.st_mode)
    can_be_reopened = stat.S_ISREG(status.st_mode) and sys.platform == "linux"  # through /proc
    return is_folder_or_device or can_be_reopened


def _refuse_what_no_fork_can_use(output: OutputFiles) -> None:
    if output.compressed:
        raise UserError(
            f"Your code keeps {output.compressed[0]} open for compressed writing, but each episode runs in a process "
            "of its own, and their writes would corrupt it. Write to a plain file."
        )
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        raise UserError(
            "Your code uses a GPU as it is imported, but each episode runs in a fork, where CUDA cannot be used again. "
            "Serve that model separately, or set actor_rollout_ref.rollout.agent.in_process=true."
        )


@contextmanager
def _appending_to(logs: set[str]) -> Iterator[None]:
    """Make `open` append to these files, so that a second import does not empty the logs that the first began."""
    original_open = io.open

    @functools.wraps(original_open)
    def appending(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_log = "w" in mode and not isinstance(file, int) and os.path.realpath(file) in logs
        return original_open(file, mode.replace("w", "a") if is_log else mode, *args, **kwargs)

    builtins.open = io.open = appending if logs else original_open
    try:
        yield
    finally:
        builtins.open = io.open = original_open
