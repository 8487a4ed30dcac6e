"""A private Ray on this machine, or a connection to the cluster that the user names."""

import importlib
import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from verl_ext import janitor
from verl_ext.config.schema import Config
from verl_ext.errors import UserError

_TOKEN = secrets.token_hex(32)  # Ray keeps the first token that a process uses
# What only Ray's dashboard would show takes time from the threads that compute, and its record of calls keeps growing.
_WITHOUT_DASHBOARD = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}


def joins_cluster(config: Config) -> bool:
    return (config.ray_kwargs.ray_init.get("address") or os.environ.get("RAY_ADDRESS") or "local") != "local"


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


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
    with tempfile.TemporaryDirectory(prefix="verl-ext-") as home, environment(variables):
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        yield home


@contextmanager
def ray_session(config: Config) -> Iterator[None]:
    options: dict[str, Any] = {"logging_level": logging.ERROR, **config.ray_kwargs.ray_init}
    with _joined(options) if joins_cluster(config) else _private(options):
        yield


@contextmanager
def _joined(options: dict[str, Any]) -> Iterator[None]:
    import ray

    if ray.is_initialized():
        yield
        return
    try:
        ray.init(**options)
    except (ConnectionError, ValueError, TypeError) as error:
        raise UserError(f"Cannot join the Ray cluster: {error} Check RAY_ADDRESS and ray_kwargs.ray_init.") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private(options: dict[str, Any]) -> Iterator[None]:
    with private_environment() as home:
        import ray

        if ray.is_initialized():  # the caller's own, in a script or notebook
            yield
            return
        # Ray reads this when imported, which may have happened already.
        importlib.import_module("ray._private.ray_constants").ENABLE_RAY_CLUSTER = False  # type: ignore[attr-defined]
        runtime_env = dict(options.get("runtime_env") or {})
        runtime_env["env_vars"] = {"HOME": str(Path.home()), **runtime_env.get("env_vars", {})}
        options = {"include_dashboard": False, **options, "address": "local", "runtime_env": runtime_env}
        others = set(psutil.Process().children())
        settings = {"RAY_worker_niceness": "0"} | ({} if options["include_dashboard"] else _WITHOUT_DASHBOARD)
        try:
            with environment({name: os.environ.get(name, value) for name, value in settings.items()} | {"HOME": home}):
                ray.init(**options)
        except (ValueError, TypeError) as error:
            raise UserError(f"Ray does not start with these ray_kwargs.ray_init: {error}") from None
        daemons = list(set(psutil.Process().children()) - others)
        command = [
            sys.executable,
            "-P",
            janitor.__file__,
            home,
            *(str(p.pid) for p in janitor.with_descendants(daemons)),
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
            try:
                yield
            finally:
                started = janitor.with_descendants(daemons)
                ray.shutdown()
                janitor.end(started)  # Ray leaves workers to notice in their own time
