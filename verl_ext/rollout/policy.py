"""The policy as environments see it: an engine whose weights may change under an episode, and a record."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from verl_ext.core.episode import Episode, Segment
from verl_ext.core.sampling import Sampling
from verl_ext.core.seeding import derive_seed
from verl_ext.engines.base import Completion, Engine, FinishReason, Request
from verl_ext.system.timeline import span
from verl_ext.weights.parcels import Bucket


class PausableEngine:
    """Takes running answers off the engine for a pause or new weights. They then go on from where they were."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.version = engine, 0
        self.running = asyncio.Event()
        self.running.set()
        self._generating: dict[str, asyncio.Task[Completion]] = {}

    async def pause(self) -> None:
        self.running.clear()
        await self._stop(dict(self._generating))

    async def load_weights(self, version: int, buckets: Iterable[Bucket]) -> None:
        await self.pause()
        with span("load weights"):
            await self.engine.load_weights(buckets)
        self.version = version
        self.running.set()

    async def extend(self, segment: Segment, request: Request) -> FinishReason:
        """Sample onto the end of the segment, which is the request's prompt. If cancelled, it keeps what it had."""
        limit = request.sampling.max_tokens
        while (done := len(segment.tokens) - len(request.prompt)) < limit:
            while not self.running.is_set():
                await self.running.wait()
            piece = Request(
                id=f"{request.id}/{self.version}/{done}",
                prompt=list(segment.tokens),
                sampling=replace(request.sampling, max_tokens=limit - done),
                seed=derive_seed(request.seed, "from", done),
                priority=request.priority,
            )
            if (reason := await self._generate(segment, piece)) != "abort":
                return reason
        return "length"

    async def _generate(self, segment: Segment, request: Request) -> FinishReason:
        version = self.version
        task = self._generating[request.id] = asyncio.create_task(self.engine.generate(request))
        try:
            with span("generate"):
                await asyncio.wait([task])
        finally:
            await self._stop({request.id: task})
            del self._generating[request.id]
            segment.add_sampled(task.result().tokens, task.result().log_probs, version)
        return task.result().finish_reason

    async def _stop(self, tasks: dict[str, asyncio.Task[Completion]]) -> None:
        while running := {name: task for name, task in tasks.items() if not task.done()}:
            await asyncio.sleep(0)  # a task that has not begun is unknown to the engine
            await self.engine.abort(list(running))
            await asyncio.wait(running.values(), timeout=1)


class RecordingPolicy:
    def __init__(self, engine: PausableEngine, sampling: Sampling, key: str, seed: int, priority: int) -> None:
        self._engine, self._sampling, self._key, self._priority = engine, sampling, key, priority
        self.episode, self.seed, self._turns = Episode(), seed, 0

    def observe(self, tokens: list[int]) -> None:
        self.episode.segments[-1].add_observed(tokens)

    async def sample(self) -> list[int]:
        segment, turn = self.episode.segments[-1], self._turns
        self._turns += 1
        request = Request(
            id=f"{self._key}/{turn}",
            prompt=list(segment.tokens),
            sampling=replace(self._sampling, max_tokens=self._sampling.max_tokens - len(self.episode.sampled)),
            seed=derive_seed(self.seed, "turn", turn) if turn else self.seed,
            priority=self._priority,
        )
        self.episode.end = await self._engine.extend(segment, request)
        return segment.tokens[len(request.prompt) :]
