"""A private Ray on this machine, or a connection to the cluster that the user names."""

import importlib
import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil

from verl_ext.core.errors import UserError
from verl_ext.system import janitor
from verl_ext.system.signals import block_signals, signals_blocked
from verl_ext.system.variables import variables_set

_TOKEN = secrets.token_hex(32)  # Ray keeps the first token that a process uses
_PROMPT_WORKERS = {"RAY_worker_niceness": "0", "RAY_worker_maximum_startup_concurrency": "64"}
# What only Ray's dashboard would show takes time from the threads that compute, and its record of calls keeps growing.
_WITHOUT_DASHBOARD = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}


@contextmanager
def private_environment() -> Iterator[str]:
    """Set what keeps Ray on loopback and off the network, and yield a HOME for its daemons.

    Even with usage statistics off, a head node asks the cloud's metadata service who hosts it, unless its
    HOME holds a cluster config.
    """
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_COLOR_PREFIX": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_enable_worker_prestart": "0",  # our actors have environments of their own, so these would idle
        "RAY_prestart_worker_first_driver": "0",
    }
    with tempfile.TemporaryDirectory(prefix="verl-ext-") as home, variables_set(variables):
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        yield home


@contextmanager
def ray_session(arguments: dict[str, Any], joins: bool) -> Iterator[None]:
    options: dict[str, Any] = {"logging_level": logging.ERROR, **arguments}
    with _joined(options) if joins else _private(options):
        yield


def gpus_per_node() -> int:
    import ray

    return int(max((node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]), default=0))


@contextmanager
def _connected(options: dict[str, Any], variables: dict[str, str]) -> Iterator[None]:
    """Start Ray from a thread that blocks signals. Its processes then leave them to us, and it takes none over."""
    import ray

    # Ray's crash reporter would take SIGTERM for a crash of the driver.
    vars(importlib.import_module("ray._private.ray_constants"))["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = True
    logging.getLogger("ray._private.worker").addFilter(_is_not_about_signals)
    with ThreadPoolExecutor(1, "ray", block_signals) as thread:  # Ray's daemons end with the thread that made them
        try:
            # Ray points `breakpoint()` to its own debugger, which a later local run would then get.
            with variables_set(variables | {"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}):
                starting = thread.submit(ray.init, **options)
                try:
                    starting.result()
                finally:
                    wait([starting])
            yield
        finally:
            thread.submit(_disconnect).result()


@contextmanager
def _without_idle_daemons() -> Iterator[None]:
    """`ray.init` has no option to leave out the autoscaler and the dashboard's server, and waits for the latter."""
    node = importlib.import_module("ray._private.node").Node
    starters = {name: getattr(node, name) for name in ("start_monitor", "start_api_server") if hasattr(node, name)}
    for name in starters:
        setattr(node, name, lambda *_, **__: None)
    try:
        yield
    finally:
        for name, starter in starters.items():
            setattr(node, name, starter)


def _daemons() -> list[psutil.Process]:
    """The processes of the Ray that this process started, if it did."""
    node = importlib.import_module("ray._private.worker")._global_node
    return janitor.with_descendants([psutil.Process(own.pid) for _, own in node.live_processes()] if node else [])


def _disconnect() -> None:
    """Ray would send each daemon the signal that it blocks, and leave its workers to notice in their own time."""
    import ray

    if started := _daemons():
        node = importlib.import_module("ray._private.worker")._global_node
        reap = node.kill_all_processes

        def kill_and_reap(**options: Any) -> None:
            janitor.end(started)
            reap(**options)

        node.kill_all_processes = kill_and_reap
    ray.shutdown()


def _is_not_about_signals(record: logging.LogRecord) -> bool:
    return "SIGTERM handler" not in record.getMessage()


@contextmanager
def _joined(options: dict[str, Any]) -> Iterator[None]:
    import ray

    with ExitStack() as stack:
        try:
            if not ray.is_initialized():
                stack.enter_context(_connected(options, {}))
        except (ConnectionError, ValueError, TypeError) as error:
            raise UserError(
                f"Cannot join the Ray cluster: {error} Check RAY_ADDRESS and ray_kwargs.ray_init."
            ) from None
        yield


@contextmanager
def _private(options: dict[str, Any]) -> Iterator[None]:
    with private_environment() as home, ExitStack() as janitors, ExitStack() as stack:
        import ray

        if ray.is_initialized():  # the caller's own, in a script or notebook
            yield
            return
        # Ray reads this when imported, which may have happened already.
        importlib.import_module("ray._private.ray_constants").ENABLE_RAY_CLUSTER = False  # type: ignore[attr-defined]
        runtime_env = dict(options.get("runtime_env") or {})
        runtime_env["env_vars"] = {"HOME": str(Path.home()), **runtime_env.get("env_vars", {})}
        options = {"include_dashboard": False, **options, "address": "local", "runtime_env": runtime_env}
        settings = _PROMPT_WORKERS | ({} if options["include_dashboard"] else _WITHOUT_DASHBOARD)
        variables = {name: os.environ.get(name, value) for name, value in settings.items()} | {"HOME": home}
        try:
            with nullcontext() if options["include_dashboard"] else _without_idle_daemons():
                stack.enter_context(_connected(options, variables))
        except Exception as error:  # Ray raises this very class when a daemon does not come up
            raise UserError(f"Ray does not start: {error} Check ray_kwargs.ray_init and TMPDIR.") from None
        command = [sys.executable, "-P", janitor.__file__, home, *(str(daemon.pid) for daemon in _daemons())]
        with signals_blocked():
            cleaner = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        janitors.enter_context(cleaner)
        yield
