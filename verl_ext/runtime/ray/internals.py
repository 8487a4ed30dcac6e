"""The private parts of Ray and TransferQueue that we change, because neither has a public way to the same effect.

Each is looked up before it is replaced, so a release that has dropped one gives an error and no silent change.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from importlib.metadata import version
from typing import Any

from verl_ext.core.errors import RunError

_CONSTANTS = "ray._private.ray_constants"
_NODE = "ray._private.node"
_QUEUE_SOCKET_MODULES = "controller", "storage.simple_storage", "storage.managers.base", "utils.zmq_utils"


def keep_ray_on_loopback() -> None:
    """Make Ray listen on loopback only. Its environment variable comes too late if the user has imported Ray."""
    _replace(_CONSTANTS, "ENABLE_RAY_CLUSTER", False)


def disable_crash_reporter() -> None:
    """Keep Ray from taking a SIGTERM for a crash of the driver. Here too, Ray reads its variable on import only."""
    _replace(_CONSTANTS, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


@contextmanager
def without_idle_daemons() -> Iterator[None]:
    """Make `ray.init` leave out the autoscaler and the dashboard's server, which takes seconds to start."""
    with _replaced(_NODE, "Node.start_monitor", _do_nothing), _replaced(_NODE, "Node.start_api_server", _do_nothing):
        yield


@contextmanager
def before_stopping_daemons(action: Callable[[], object]) -> Iterator[None]:
    """Make `ray.shutdown` call `action` after the driver has disconnected, and before it stops the daemons."""
    stop_daemons = _look_up(_NODE, "Node.kill_all_processes")

    def act_and_stop(*arguments: Any, **options: Any) -> None:
        action()
        stop_daemons(*arguments, **options)

    with _replaced(_NODE, "Node.kill_all_processes", act_and_stop):
        yield


def on_each_queue_socket(configure: Callable[[Any], None]) -> None:
    """Call `configure` on every ZeroMQ socket that TransferQueue creates in this process from now on."""
    create = _look_up("transfer_queue.utils.zmq_utils", "create_zmq_socket")
    create = getattr(create, "unconfigured", create)  # the original, if an earlier call has wrapped it

    def create_and_configure(*arguments: Any, **options: Any) -> Any:
        socket = create(*arguments, **options)
        configure(socket)
        return socket

    create_and_configure.unconfigured = create  # type: ignore[attr-defined]
    for module in _QUEUE_SOCKET_MODULES:
        _replace(f"transfer_queue.{module}", "create_zmq_socket", create_and_configure)


def _look_up(module: str, path: str) -> Any:
    """Return a module's attribute by a dotted path, such as "Node.start_monitor". An empty path gives the module."""
    try:
        return reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        package = "ray" if module.startswith("ray.") else "TransferQueue"
        raise RunError(
            f"verl-ext needs {module}.{path}, which {package} {version(package)} does not have ({error}). "
            f"Install a version of {package} that verl-ext allows; `pip check` names it."
        ) from None


def _replace(module: str, path: str, value: Any) -> Any:
    """Set an attribute that must exist, and return its former value."""
    former = _look_up(module, path)
    owner, _, name = path.rpartition(".")
    setattr(_look_up(module, owner), name, value)
    return former


@contextmanager
def _replaced(module: str, path: str, value: Any) -> Iterator[None]:
    former = _replace(module, path, value)
    try:
        yield
    finally:
        _replace(module, path, former)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass
