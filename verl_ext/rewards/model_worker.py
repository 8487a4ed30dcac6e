"""Serving a reward model. One thread runs it, and requests that arrive while it is busy form the next batches."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from verl_ext.config.settings import RewardModelSettings
from verl_ext.kernels.threads import set_threads
from verl_ext.rewards.model import Encoded, RewardModel
from verl_ext.system.activity import ActivityMonitor

T = TypeVar("T")


class _Request(NamedTuple):
    messages: list[dict[str, Any]]
    variables: dict[str, Any] | None
    score: asyncio.Future[float]


class RewardModelWorker:
    """Scores conversations with a reward model, either inside a rollout worker or as a worker in a separate pool."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._activity = ActivityMonitor()
        self._waiting: list[_Request] = []
        self._serving: asyncio.Task[None] | None = None
        self._awake = asyncio.Event()
        self.passes = 0

    async def load(self, settings: RewardModelSettings) -> None:
        self._settings = settings
        threads = 1 if settings.deterministic else self._threads
        self._thread = ThreadPoolExecutor(1, "reward model", initializer=set_threads, initargs=(threads,))
        self._model = await self._on_thread(RewardModel, settings)
        await self.wake()

    async def score(self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None) -> float:
        score = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(messages, variables, score))
        if not self._serving or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await score

    async def sleep(self) -> None:
        """Move the model off a GPU that it shares with a learner. Requests wait until `wake`."""
        if self._settings.sleeps:
            self._awake.clear()
            await self._on_thread(self._model.move, "cpu")

    async def wake(self) -> None:
        await self._on_thread(self._model.move, self._settings.device)
        self._awake.set()

    async def is_active(self) -> bool:
        return self._activity.was_busy()

    async def progress(self) -> int | None:
        """Return the count of forward passes, for the stall watchdog, or None while there is nothing to score."""
        return self.passes if self._serving and not self._serving.done() else None

    async def _serve(self) -> None:
        while self._waiting:
            waiting, self._waiting = self._waiting, []
            try:
                await self._score_all([request for request in waiting if not request.score.done()])
            except Exception as error:
                for request in waiting:
                    if not request.score.done():
                        request.score.set_exception(error)

    async def _score_all(self, requests: list[_Request]) -> None:
        inputs = await self._on_thread(
            lambda: [self._model.encode(request.messages, request.variables) for request in requests]
        )
        for batch in self._batches(inputs):
            await self._awake.wait()
            scores = await self._on_thread(self._model.scores, [inputs[index] for index in batch])
            self.passes += 1
            for index, score in zip(batch, scores, strict=True):
                if not requests[index].score.done():  # it is done if its draw was aborted
                    requests[index].score.set_result(score)

    def _batches(self, inputs: list[Encoded]) -> Iterator[list[int]]:
        """Yield the indices of each batch. Similar lengths go together, so that there is little padding.

        In deterministic mode each input goes alone, since its neighbours could change the last bits of its score.
        """
        lengths = [len(encoded["input_ids"]) for encoded in inputs]
        batch: list[int] = []
        max_rows = 1 if self._settings.deterministic else self._settings.max_num_seqs
        max_tokens = self._settings.max_num_batched_tokens
        for index in sorted(range(len(inputs)), key=lengths.__getitem__):
            padded_tokens = (len(batch) + 1) * lengths[index]  # this input would be the batch's longest
            if batch and (len(batch) == max_rows or padded_tokens > max_tokens):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    async def _on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))
