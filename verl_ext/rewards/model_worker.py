"""Serving a reward model: one thread owns it, and scores together the answers that have come meanwhile."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from verl_ext.config.settings import RewardModelSettings
from verl_ext.kernels.threads import set_threads
from verl_ext.rewards.model import Encoded, RewardModel
from verl_ext.system.activity import Activity

T = TypeVar("T")


class _Answer(NamedTuple):
    messages: list[dict[str, Any]]
    variables: dict[str, Any] | None
    score: asyncio.Future[float]


class RewardModelWorker:
    """It lives in a rollout worker, or as a role of its own in the reward model's pool."""

    def __init__(self, threads: int) -> None:
        self._threads, self._activity = threads, Activity()
        self._waiting: list[_Answer] = []
        self._serving: asyncio.Task[None] | None = None
        self._awake = asyncio.Event()
        self.passes = 0

    async def load(self, settings: RewardModelSettings) -> None:
        self._settings = settings
        self._thread = ThreadPoolExecutor(
            1, "reward model", set_threads, (1 if settings.deterministic else self._threads,)
        )
        self._model = await self._on_thread(RewardModel, settings)
        await self.wake()

    async def score(self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None) -> float:
        self._waiting.append(_Answer(messages, variables, score := asyncio.get_running_loop().create_future()))
        if not self._serving or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await score

    async def sleep(self) -> None:
        """Leave the GPU to the learner, if they share it. Answers that come meanwhile wait."""
        if self._settings.sleeps:
            self._awake.clear()
            await self._on_thread(self._model.move, "cpu")

    async def wake(self) -> None:
        await self._on_thread(self._model.move, self._settings.device)
        self._awake.set()

    async def is_active(self) -> bool:
        return self._activity.since_last_look()

    async def progress(self) -> int | None:
        return self.passes if self._serving and not self._serving.done() else None

    async def _serve(self) -> None:
        while self._waiting:
            waiting, self._waiting = self._waiting, []
            try:
                await self._score_all([own for own in waiting if not own.score.done()])
            except Exception as error:
                for own in waiting:
                    if not own.score.done():
                        own.score.set_exception(error)

    async def _score_all(self, answers: list[_Answer]) -> None:
        inputs = await self._on_thread(lambda: [self._model.encode(own.messages, own.variables) for own in answers])
        for batch in self._batches(inputs):
            await self._awake.wait()
            scores = await self._on_thread(self._model.scores, [inputs[index] for index in batch])
            self.passes += 1
            for index, score in zip(batch, scores, strict=True):
                if not answers[index].score.done():  # else its draw was given up
                    answers[index].score.set_result(score)

    def _batches(self, inputs: list[Encoded]) -> Iterator[list[int]]:
        """Of like lengths, so that there is little padding. An exact score has no neighbour to depend on."""
        lengths, batch = [len(own["input_ids"]) for own in inputs], list[int]()
        most = 1 if self._settings.deterministic else self._settings.max_num_seqs
        for index in sorted(range(len(inputs)), key=lengths.__getitem__):
            if batch and (
                len(batch) == most or (len(batch) + 1) * lengths[index] > self._settings.max_num_batched_tokens
            ):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    async def _on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))
