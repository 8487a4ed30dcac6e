"""A private Ray on this machine, or a connection to the cluster that the user names."""

import logging
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

from verl_ext.core.errors import RunError, UserError
from verl_ext.processes.reaper import start_reaper
from verl_ext.processes.tree import kill_trees, with_descendants
from verl_ext.runtime.ray import internals
from verl_ext.system.signals import block_signals
from verl_ext.system.variables import variables_set

_TOKEN = secrets.token_hex(32)  # Ray keeps the first token that a process uses
_QUICK_WORKER_START = {"RAY_worker_niceness": "0", "RAY_worker_maximum_startup_concurrency": "64"}
# Only the dashboard shows these metrics and events. They take time from training, and their record keeps growing.
_WITHOUT_DASHBOARD = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}


@contextmanager
def private_environment() -> Iterator[str]:
    """Set the variables that keep Ray on loopback and off the network, and yield a HOME for its daemons.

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
    """Join a cluster or start a private Ray, for the length of the block. `arguments` are passed to `ray.init`."""
    options: dict[str, Any] = {"logging_level": logging.ERROR, **arguments}
    session = _joined(options) if joins else _private(options)
    with session:
        yield


def gpus_per_node() -> int:
    """Return the largest number of GPUs that a live node of the connected cluster has."""
    import ray

    return int(max((node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]), default=0))


@contextmanager
def _joined(options: dict[str, Any]) -> Iterator[None]:
    import ray

    with ExitStack() as stack:
        try:
            if not ray.is_initialized():
                stack.enter_context(_connected(options, variables={}))
        except (ConnectionError, ValueError, TypeError) as error:
            raise UserError(
                f"Cannot join the Ray cluster: {error} Check RAY_ADDRESS and ray_kwargs.ray_init."
            ) from None
        yield


@contextmanager
def _private(options: dict[str, Any]) -> Iterator[None]:
    """Start a Ray of our own. On the way out, `stack` shuts it down first, and `after_shutdown` unwinds after that."""
    with private_environment() as home, ExitStack() as after_shutdown, ExitStack() as stack:
        import ray

        if ray.is_initialized():  # The caller has started Ray, in a script or a notebook.
            yield
            return
        internals.keep_ray_on_loopback()
        runtime_env = dict(options.get("runtime_env") or {})
        # The daemons get the temporary HOME, but the actors need the user's, which holds caches and logins.
        runtime_env["env_vars"] = {"HOME": str(Path.home()), **runtime_env.get("env_vars", {})}
        options = {"include_dashboard": False, **options, "address": "local", "runtime_env": runtime_env}
        defaults = _QUICK_WORKER_START | ({} if options["include_dashboard"] else _WITHOUT_DASHBOARD)
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | {"HOME": home}
        daemons: list[psutil.Process] = []
        # Kill the daemons ourselves. They block the signal that Ray would send (see `_connected`), and Ray would not
        # wait for their worker processes.
        after_shutdown.enter_context(internals.before_stopping_daemons(lambda: kill_trees(daemons)))
        with nullcontext() if options["include_dashboard"] else internals.without_idle_daemons():
            try:
                stack.enter_context(_connected(options, variables, lambda context: daemons.extend(_daemons(context))))
            except RunError:
                raise
            except Exception as error:  # Ray raises a plain Exception when a daemon does not come up.
                raise UserError(f"Ray does not start: {error} Check ray_kwargs.ray_init and TMPDIR.") from None
        # If the driver is killed, Ray's agents would otherwise spend a minute trying to reach the dead cluster.
        after_shutdown.enter_context(start_reaper([daemon.pid for daemon in daemons], home))
        yield


@contextmanager
def _connected(
    options: dict[str, Any], variables: dict[str, str], on_start: Callable[[Any], object] = lambda context: None
) -> Iterator[None]:
    """Call `ray.init` with the environment `variables`, pass its result to `on_start`, and shut down after the block.

    Ray is started from a thread that blocks the stop signals. So Ray installs no handlers in the driver, and its
    daemons inherit the block. That thread must last as long as the session, because the daemons end when it does.
    """
    import ray

    internals.disable_crash_reporter()
    with ThreadPoolExecutor(1, thread_name_prefix="ray", initializer=block_signals) as thread:
        try:
            # Ray points `breakpoint()` to its own debugger, which a later local run would then get.
            with variables_set(variables | {"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}):
                starting = thread.submit(lambda: on_start(ray.init(**options)))
                try:
                    starting.result()
                finally:
                    wait([starting])  # After a signal, Ray must finish starting before it can be shut down.
            yield
        finally:
            thread.submit(ray.shutdown).result()


def _daemons(context: Any) -> list[psutil.Process]:
    """Return the processes that `ray.init` has started: our children that name its session, and their descendants."""
    session = Path(context.address_info["session_dir"]).name
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if session in " ".join(child.cmdline()):
                found.append(child)
    return with_descendants(found)
