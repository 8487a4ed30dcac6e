"""Running a worker, such as a learner, as a Ray actor behind a typed handle. Ray's errors are turned into ours."""

import asyncio
import concurrent.futures
import gc
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from verl_ext.core.errors import RunError, WorkerFailed, WorkerLost
from verl_ext.runtime.base import Worker

Role = TypeVar("Role")
_COLOURS = re.compile(r"\x1b\[\d+m")  # the terminal colour codes in Ray's tracebacks, such as ESC[36m
_pending_calls: set[concurrent.futures.Future[Any]] = set()


async def await_ray_call(reference: Any) -> Any:
    """Return the result of a Ray call. Await every call through this, so that `wait_for_pending_calls` sees it."""
    future = reference.future()
    _pending_calls.add(future)
    future.add_done_callback(_pending_calls.discard)
    return await asyncio.shield(asyncio.wrap_future(future))


async def wait_for_pending_calls() -> None:
    """Wait up to 10 s for the calls under way, even those that nobody awaits any more.

    A result that arrives while Ray shuts down would crash this process.
    """
    await asyncio.to_thread(concurrent.futures.wait, list(_pending_calls), timeout=10)


def spawn(name: str, class_name: str, build: Callable[[], Role], options: dict[str, Any]) -> Worker[Role]:
    """Start an actor, which calls `build` to make the worker.

    Our messages call the worker `name`. Ray's logs and `ps` show `class_name`.
    """
    actor_class: Any = ray.remote(type(class_name, (_Actor,), {}))
    actor = actor_class.options(max_concurrency=1_000_000, **options).remote(build)
    return Worker(name, cast(Role, _Proxy(name, actor)), partial(ray.kill, actor))


class _Actor:
    """Holds a worker object in an actor's process, and passes calls on to that object."""

    def __init__(self, build: Callable[[], Any]) -> None:
        # `build` imports large libraries. Garbage collection would take a fifth of that time, and scanning their
        # objects would later pause every step, so it is off meanwhile, and those objects are then frozen.
        gc.disable()
        self._worker = build()
        gc.freeze()
        gc.enable()

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._worker, method)(*arguments)


class _Proxy:
    """Stands in for a worker in another process. `proxy.method(...)` runs in the actor, and takes no keywords."""

    def __init__(self, name: str, actor: Any) -> None:
        self._name = name
        self._actor = actor

    def __reduce__(self) -> tuple[Any, ...]:
        return _Proxy, (self._name, self._actor)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return await await_ray_call(self._actor.call.remote(method, *arguments))
        except RayTaskError as error:
            # Our own errors and those of files reach the caller unchanged. Any other may stem from a dead peer.
            is_network = isinstance(error.cause, ConnectionError | TimeoutError)
            if isinstance(error.cause, RunError | OSError) and not is_network:
                raise error.cause from None
            raise WorkerFailed(f"{self._name} failed:\n{_COLOURS.sub('', str(error))}") from None
        except OutOfMemoryError:
            raise WorkerLost(f"{self._name} was killed because its node ran out of memory.") from None
        except RayError as error:
            raise WorkerLost(f"{self._name} died ({type(error).__name__}).") from None
