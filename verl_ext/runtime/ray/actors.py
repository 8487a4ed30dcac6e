"""Roles as Ray actors behind typed handles, with Ray's errors turned into ours."""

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
_COLOURS = re.compile(r"\x1b\[\d+m")
_unanswered: set[concurrent.futures.Future[Any]] = set()


async def answer(reference: Any) -> Any:
    """Await a Ray call through this, never directly, so that `all_answered` knows of it."""
    future = reference.future()
    _unanswered.add(future)
    future.add_done_callback(_unanswered.discard)
    return await asyncio.shield(asyncio.wrap_future(future))


async def all_answered() -> None:
    """An answer that arrives while Ray shuts down ends the whole process, even if nobody awaits it any more."""
    await asyncio.to_thread(concurrent.futures.wait, list(_unanswered), 10)


def spawn(name: str, title: str, build: Callable[[], Role], options: dict[str, Any]) -> Worker[Role]:
    """`build` runs in the actor, which Ray's logs and `ps` show under `title`."""
    titled: Any = ray.remote(type(title, (_Actor,), {}))
    actor = titled.options(max_concurrency=1_000_000, **options).remote(build)
    return Worker(name, cast(Role, _Proxy(name, actor)), partial(ray.kill, actor))


class _Actor:
    def __init__(self, build: Callable[[], Any]) -> None:
        gc.disable()  # modules are no garbage, and searching them takes a fifth of the import and pauses every step
        self._role = build()
        gc.freeze()
        gc.enable()

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._role, method)(*arguments)


class _Proxy:
    """Stands for a role in the driver. Each of its methods is the role's, called in the actor."""

    def __init__(self, name: str, actor: Any) -> None:
        self._name, self._actor = name, actor

    def __reduce__(self) -> tuple[Any, ...]:
        return _Proxy, (self._name, self._actor)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return await answer(self._actor.call.remote(method, *arguments))
        except RayTaskError as error:
            is_network = isinstance(error.cause, ConnectionError | TimeoutError)
            if isinstance(error.cause, RunError | OSError) and not is_network:
                raise error.cause from None
            raise WorkerFailed(f"{self._name} failed:\n{_COLOURS.sub('', str(error))}") from None
        except OutOfMemoryError:
            raise WorkerLost(f"{self._name} was killed because its node ran out of memory.") from None
        except RayError as error:
            raise WorkerLost(f"{self._name} died ({type(error).__name__}).") from None
