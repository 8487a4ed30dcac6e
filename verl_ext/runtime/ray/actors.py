"""Making actors and calling them, with Ray's errors turned into ours."""

import asyncio
import concurrent.futures
import gc
import importlib
import re
import time
from collections.abc import Awaitable, Iterable
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from verl_ext.core.errors import RunError, WorkerLost

_COLOURS = re.compile(r"\x1b\[\d+m")
_unanswered: set[concurrent.futures.Future[Any]] = set()


def answer(reference: Any) -> Awaitable[Any]:
    """Await a Ray call through this, never directly, so that `all_answered` knows of it."""
    future = reference.future()
    _unanswered.add(future)
    future.add_done_callback(_unanswered.discard)
    return asyncio.shield(asyncio.wrap_future(future))


async def all_answered() -> None:
    """An answer that arrives while Ray shuts down ends the whole process, even if nobody awaits it any more."""
    await asyncio.to_thread(concurrent.futures.wait, list(_unanswered), 10)


class Worker:
    """Imports the real actor class in the worker, which spares the driver the modelling libraries."""

    def __init__(self, module: str, name: str, arguments: tuple[Any, ...]) -> None:
        gc.disable()  # modules are no garbage, and searching them takes a fifth of the import and pauses every step
        self._actor = getattr(importlib.import_module(module), name)(*arguments)
        gc.freeze()
        gc.enable()

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._actor, method)(*arguments)


class Remote:
    def __init__(self, name: str, handle: Any) -> None:
        self.name, self.handle = name, handle

    @classmethod
    def spawn(cls, name: str, module: str, class_name: str, options: dict[str, Any], *arguments: Any) -> "Remote":
        named: Any = ray.remote(type(class_name, (Worker,), {}))  # as Ray's logs and `ps` will show it
        return cls(name, named.options(max_concurrency=1_000_000, **options).remote(module, class_name, arguments))

    def call(self, method: str, *arguments: Any) -> asyncio.Task[Any]:
        """The call is sent at once, so calls arrive in the order in which they are made."""
        return asyncio.create_task(self.result(self.handle.call.remote(method, *arguments)))

    async def result(self, reference: Any) -> Any:
        try:
            return await answer(reference)
        except RayTaskError as error:
            if isinstance(error.cause, RunError | OSError) and not isinstance(
                error.cause, ConnectionError | TimeoutError
            ):
                raise error.cause from None
            raise WorkerFailed(f"{self.name} failed:\n{_COLOURS.sub('', str(error))}") from None
        except OutOfMemoryError:
            raise WorkerLost(f"{self.name} was killed because its node ran out of memory.") from None
        except RayError as error:
            raise WorkerLost(f"{self.name} died ({type(error).__name__}).") from None

    def probe(self) -> Awaitable[int | None]:
        """A count that rises while it works; None while it is idle."""
        return self.call("progress")

    def kill(self) -> None:
        ray.kill(self.handle)


class WorkerFailed(WorkerLost):
    """A worker raised. That is often the echo of another's death, so it is treated as a loss unless all are alive."""


async def together(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Like `gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def until_lost(remote: Remote, stall_timeout_s: float) -> WorkerLost:
    """Return once the worker has died, or has had work and made no progress for too long."""
    last, changed = None, time.monotonic()
    while time.monotonic() - changed < stall_timeout_s:
        await asyncio.sleep(min(2, stall_timeout_s / 4))
        try:
            progress = await asyncio.wait_for(remote.probe(), stall_timeout_s)
        except WorkerLost as loss:
            return loss
        except TimeoutError:
            break
        if progress is None or progress != last:
            last, changed = progress, time.monotonic()
    return WorkerLost(f"{remote.name} made no progress for {stall_timeout_s:g} s (trainer.stall_timeout_s).")
