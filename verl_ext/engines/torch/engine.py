"""The built-in engine, which runs a transformers model in plain torch."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from verl_ext.config.settings import EngineSettings
from verl_ext.core.images import Images
from verl_ext.engines.base import Completion, Request
from verl_ext.engines.torch.model import TorchModel
from verl_ext.kernels.threads import set_threads
from verl_ext.system.timeline import span

T = TypeVar("T")
_BURST_WAIT_S = 0.01
"""How long an idle engine waits for more requests. They come in bursts, and a step costs much the same for many."""


def _prepare_thread(threads: int) -> None:
    set_threads(threads)
    torch.set_grad_enabled(False)


class TorchEngine:
    """The `Engine` on torch. One thread owns the model, and an asyncio task hands it new requests between steps."""

    def __init__(self, model: TorchModel, thread: ThreadPoolExecutor) -> None:
        self._model, self._thread = model, thread
        self.notes = model.notes
        self.invariance_problem = model.invariance_problem
        self._arrived: list[Request] = []
        self._aborted: set[str] = set()
        self._results: dict[str, asyncio.Future[Completion]] = {}
        self._stepping: asyncio.Task[None] | None = None
        self.usage = model.batcher.usage

    @property
    def tokens_generated(self) -> int:
        """An image counts as one, since a step with many of them may take minutes."""
        vision = self._model.vision
        return self._model.batcher.tokens_generated + (vision.cache.computed if vision else 0)

    @classmethod
    async def start(cls, settings: EngineSettings, threads: int) -> TorchEngine:
        thread = ThreadPoolExecutor(1, thread_name_prefix="engine", initializer=_prepare_thread, initargs=(threads,))
        return cls(await asyncio.wrap_future(thread.submit(TorchModel, settings)), thread)

    async def generate(self, request: Request) -> Completion:
        result = self._results[request.id] = asyncio.get_running_loop().create_future()
        self._arrived.append(request)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        return await result

    async def abort(self, request_ids: list[str]) -> None:
        self._aborted.update(self._results.keys() & request_ids)

    async def load_weights(self, buckets: Iterable[dict[str, torch.Tensor]]) -> None:
        await self._on_thread(self._model.load_weights, buckets)

    async def image_features(self, images: Images) -> dict[str, bytes]:
        assert self._model.vision
        features = await self._on_thread(self._model.vision.cache.features, images)
        return {digest: one.as_bytes() for digest, one in features.items()}

    async def sleep(self) -> None:
        await self._on_thread(self._model.release_memory)

    async def close(self) -> None:
        await self.abort(list(self._results))
        if self._stepping:
            await asyncio.wait([self._stepping])
        self._thread.shutdown()

    async def _on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    async def _step_until_idle(self) -> None:
        await asyncio.sleep(_BURST_WAIT_S)
        while self._results:
            arrived, self._arrived = self._arrived, []
            aborted, self._aborted = self._aborted, set()
            ended: dict[str, Completion | Exception]
            try:
                ended = dict(await self._on_thread(self._step, arrived, aborted))
            except Exception as error:  # fail every open request, even those that arrived during the step
                ended = dict.fromkeys(self._results, error)
                self._arrived = []
                self._model.batcher.abort(set(ended))
            for request_id, outcome in ended.items():
                result = self._results.pop(request_id)
                self._aborted.discard(request_id)
                if result.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    result.set_exception(outcome)
                else:
                    result.set_result(outcome)

    def _step(self, arrived: list[Request], aborted: set[str]) -> dict[str, Completion]:
        batcher = self._model.batcher
        for request in arrived:
            batcher.add(request)
        ended = batcher.abort(aborted) if aborted else {}
        if ended or not batcher.busy:  # an abort should not have to wait for a forward pass
            return ended
        with span("engine step"):
            return batcher.step()
