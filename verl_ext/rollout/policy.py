"""The policy as environments see it, on top of an engine whose weights may change in the middle of an episode.

An episode waits in `PausableEngine.sample` for the engine's answer. `pause` aborts the running requests, and waits
until each has returned its tokens so far. The episodes then wait for `running`, which `load_weights` sets again, and
send new requests for the rest of their answers.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from verl_ext.core.episode import Episode, Segment, Turn
from verl_ext.core.sampling import Sampling
from verl_ext.core.seeding import derive_seed
from verl_ext.core.task import Task
from verl_ext.engines.base import Completion, Engine, FinishReason, IsComplete, Request
from verl_ext.environments.base import Environment
from verl_ext.system.timeline import span
from verl_ext.weights.shards import Bucket


class PausableEngine:
    """Wraps an engine so that it can be paused or given new weights in the middle of an answer."""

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

    async def sample(self, answer: Segment, request: Request) -> FinishReason:
        """Sample the rest of an answer into its segment, in as many requests as it takes.

        If cancelled, the segment keeps what it has.
        """
        limit = request.sampling.max_tokens
        while (done := len(answer.tokens)) < limit:
            while not self.running.is_set():  # The engine may be paused again before this task wakes.
                await self.running.wait()
            is_complete = request.is_complete
            if done and is_complete:  # A stop string may have begun before the pause.
                is_complete = partial(_is_complete_after, list(answer.tokens), is_complete)
            rest = replace(
                request,
                id=f"{request.id}/{self.version}/{done}",
                prompt=request.prompt.followed_by(answer.tokens),
                sampling=replace(request.sampling, max_tokens=limit - done),
                seed=derive_seed(request.seed, "from", done),
                recorded=len(request.prompt) + done - 1 if done else request.recorded,
                is_complete=is_complete,
            )
            if (reason := await self._generate(answer, rest)) != "abort":
                return reason
        return "length"

    async def _generate(self, segment: Segment, request: Request) -> FinishReason:
        """Run one request, and append its tokens to the segment even if it is aborted or this task is cancelled."""
        version = self.version
        task = self._generating[request.id] = asyncio.create_task(self.engine.generate(request))
        try:
            with span("generate"):
                await asyncio.wait([task])  # Unlike `await task`, this does not pass a cancellation on.
        finally:
            await self._stop({request.id: task})
            del self._generating[request.id]
            completion = task.result()
            segment.add_sampled(completion.tokens, completion.log_probs, version, completion.columns)
        return completion.finish_reason

    async def _stop(self, tasks: dict[str, asyncio.Task[Completion]]) -> None:
        """Abort these requests, and wait until each has returned what it had."""
        while running := {name: task for name, task in tasks.items() if not task.done()}:
            await asyncio.sleep(0)  # Let new tasks start, since the engine cannot abort what it has not seen.
            await self.engine.abort(list(running))
            await asyncio.wait(running.values(), timeout=1)


def _is_complete_after(earlier: list[int], is_complete: IsComplete, tokens: list[int]) -> bool:
    return is_complete(earlier + tokens)


@dataclass(frozen=True)
class Sampler:
    """The engine and the sampling settings that all the episodes of one draw share."""

    engine: PausableEngine
    sampling: Sampling
    stop: tuple[str, ...]
    tokenizer: Any
    priority: int
    setup_seed: int = 0

    def stop_check(self, turn_stops: tuple[str, ...]) -> IsComplete | None:
        """Return a test of whether an answer has reached a stop string of the run or the turn, if there are any."""
        if not (strings := self.stop + turn_stops):
            return None
        # A token has at least one byte, so this many of the last tokens cover any of the strings.
        tail = max(len(string.encode()) for string in strings) + 2

        def is_complete(tokens: list[int]) -> bool:
            text = self.tokenizer.decode(tokens[-tail:], skip_special_tokens=False)
            return any(string in text for string in strings)

        return is_complete


class RecordingPolicy:
    """The `Policy` of one episode. It turns each turn into a request to the engine, and counts the tokens sampled."""

    def __init__(self, sampler: Sampler, key: str, seed: int) -> None:
        self._sampler, self._key = sampler, key
        self.seed, self.setup_seed = seed, sampler.setup_seed
        self.episode = Episode()
        self._turns: list[Turn] = []

    @property
    def tokens_sampled(self) -> int:
        """The number of tokens sampled so far, including those of turns that were cancelled."""
        return sum(len(turn.answer.tokens) for turn in self._turns)

    async def play(self, environment: Environment, task: Task) -> None:
        await environment.play(task, self)

    async def sample(self, turn: Turn, may_continue: bool = False) -> None:
        turn.finish_reason = await self._sampler.engine.sample(turn.answer, self._request(turn, may_continue))

    def _request(self, turn: Turn, may_continue: bool) -> Request:
        """Count a new turn, and return the request for its whole answer."""
        sampler = self._sampler
        context, sampled = turn.context()
        self._turns.append(turn)
        return Request(
            id=f"{self._key}/{len(self._turns)}",
            prompt=context,
            sampling=replace(sampler.sampling, max_tokens=turn.max_tokens or sampler.sampling.max_tokens),
            seed=turn.seed,
            priority=sampler.priority,
            sampled=sampled,
            recorded=max((span[-1] for span in sampled if span), default=0),
            may_continue=may_continue,
            is_complete=sampler.stop_check(turn.stop),
        )
