"""A rollout worker: it turns a prompt into a group of scored answers and puts them in the store."""

import asyncio
import json
import zlib
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_ext.config.plan import Plan
from verl_ext.core.records import Group, Tag, answer_keys
from verl_ext.core.seeding import derive_seed
from verl_ext.core.task import Prompt
from verl_ext.data.tokenizer import load_tokenizer, stop_token_ids
from verl_ext.engines.base import Completion, Engine, Request, Sampling
from verl_ext.rewards import RewardPool, RewardRequest, RewardResult, RewardSpec
from verl_ext.system.timeline import span

Put = Callable[[dict[str, dict[str, Tensor]]], Awaitable[None]]


@dataclass
class _Answer:
    key: str
    seed: int
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: str = "abort"
    text: str = ""


class RolloutWorker:
    def __init__(self, plan: Plan, engine: Engine, rewards: RewardPool, put: Put) -> None:
        self._plan, self.engine, self._rewards, self._put = plan, engine, rewards, put
        self._tokenizer = load_tokenizer(plan)
        self._stop_ids = () if plan.config.rollout.ignore_eos else stop_token_ids(plan, self._tokenizer)
        self._groups: dict[int, asyncio.Future[list[RewardResult]]] = {}
        self._generating: dict[str, asyncio.Task[Completion]] = {}
        self._open = asyncio.Event()
        self._open.set()
        self._version, self._changing, self._calls_ended = 0, False, 0

    @classmethod
    async def start(cls, plan: Plan, spec: RewardSpec, threads: int, put: Put) -> "RolloutWorker":
        rewards = RewardPool(spec, plan.reward_workers_each)
        engine: Engine
        if plan.engine == "vllm":
            from verl_ext.engines.vllm.engine import VllmEngine

            engine, _ = await asyncio.gather(VllmEngine.start(plan, threads), rewards.start())
        else:
            from verl_ext.engines.torch.engine import TorchEngine

            engine, _ = await asyncio.gather(TorchEngine.start(plan, threads), rewards.start())
        return cls(plan, engine, rewards, put)

    @property
    def progress(self) -> int | None:
        """A count that rises while the worker gets on; None while it has nothing to do."""
        busy = self._changing or (self._groups and self._open.is_set())
        return self.engine.tokens_generated + self._calls_ended if busy else None

    async def produce(self, ticket: int, prompt: Prompt, validation: bool) -> Group | int:
        """Return the stored group or, if it was aborted, the number of tokens spent on it."""
        if prompt.token_ids is None:
            return Group(draw=prompt.draw, row=prompt.row, data_source=prompt.data_source)
        rollout = self._plan.config.rollout
        settings, stream = (rollout.val_kwargs, "validation") if validation else (rollout, "sample")
        sampling = Sampling(
            max_tokens=self._plan.config.data.max_response_length,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            stop_ids=self._stop_ids,
        )
        seed = self._plan.seed if rollout.seed is None else rollout.seed
        keys = answer_keys(ticket, settings.n)
        answers = [_Answer(key, derive_seed(seed, stream, prompt.draw, sibling)) for sibling, key in enumerate(keys)]
        priority = -1 if validation else prompt.draw  # the trainer is waiting for validation
        tasks = [asyncio.create_task(self._answer(answer, prompt, sampling, priority)) for answer in answers]
        self._groups[ticket] = asyncio.gather(*tasks)
        try:
            results = await self._groups[ticket]
        except asyncio.CancelledError:
            await asyncio.wait(tasks)
            return sum(len(answer.tokens) for answer in answers)
        finally:
            self._groups.pop(ticket, None)
        return await self._store(prompt, answers, results)

    def abort(self, ticket: int) -> None:
        if group := self._groups.pop(ticket, None):
            group.cancel()

    async def pause(self, sleep: bool) -> None:
        """Take running answers off the engine. They go on from where they are after `load`."""
        self._open.clear()
        self._changing = True
        await self._stop(dict(self._generating))
        if sleep:
            await self.engine.sleep()
        self._changing = False

    async def load(self, version: int, buckets: Iterable[dict[str, Tensor]]) -> None:
        await self.pause(sleep=False)
        self._changing = True
        with span("load weights"):
            await self.engine.load_weights(buckets)
        self._version, self._changing = version, False
        self._calls_ended += 1
        self._open.set()

    async def close(self) -> None:
        await asyncio.gather(self.engine.close(), self._rewards.close())

    async def _answer(self, answer: _Answer, prompt: Prompt, sampling: Sampling, priority: int) -> RewardResult:
        while answer.finish_reason == "abort":
            while not self._open.is_set():
                await self._open.wait()
            done = len(answer.tokens)
            request = Request(
                id=f"{answer.key}/{self._version}/{done}",
                prompt=[*(prompt.token_ids or ()), *answer.tokens],
                sampling=replace(sampling, max_tokens=sampling.max_tokens - done),
                seed=derive_seed(answer.seed, "from", done),
                priority=priority,
            )
            await self._generate(answer, request)
            if answer.finish_reason == "abort" and len(answer.tokens) == sampling.max_tokens:
                answer.finish_reason = "length"
        answer.text = self._tokenizer.decode(answer.tokens, skip_special_tokens=True)
        truncated, seed = answer.finish_reason == "length", derive_seed(answer.seed, "reward")
        raw_text = self._tokenizer.decode(answer.tokens, skip_special_tokens=False)
        to_score = RewardRequest(prompt, answer.text, len(answer.tokens), truncated, seed, raw_text)
        with span("reward"):
            result = await self._rewards.score(to_score)
        self._calls_ended += 1
        return result

    async def _generate(self, answer: _Answer, request: Request) -> None:
        version = self._version
        task = self._generating[request.id] = asyncio.create_task(self.engine.generate(request))
        try:
            with span("generate"):
                await asyncio.wait([task])
        finally:
            await self._stop({request.id: task})  # if cancelled, to count what it had
            del self._generating[request.id]
            completion = task.result()
            answer.tokens += completion.tokens
            answer.log_probs += completion.log_probs
            answer.versions += [version] * len(completion.tokens)
            answer.finish_reason = completion.finish_reason

    async def _stop(self, tasks: dict[str, asyncio.Task[Completion]]) -> None:
        while running := {name: task for name, task in tasks.items() if not task.done()}:
            await asyncio.sleep(0)  # a task that has not begun is unknown to the engine
            await self.engine.abort(list(running))
            await asyncio.wait(running.values(), timeout=1)

    async def _store(self, prompt: Prompt, answers: list[_Answer], results: list[RewardResult]) -> Group:
        # A failed answer must gain nothing by failing, whatever the reward's scale.
        worst = min(
            (r for r in results if not (r.error or r.timed_out)), key=lambda r: r.score, default=RewardResult(0.0, {})
        )
        prompt_ids = np.array(prompt.token_ids, dtype=np.int32)
        tags, rows = [], {}
        for sibling, (answer, result) in enumerate(zip(answers, results, strict=True)):
            error = result.error or (f"Scoring row {prompt.row} timed out." if result.timed_out else None)
            scored, response = worst if error else result, np.array(answer.tokens, dtype=np.int32)
            tags.append(
                Tag(
                    key=answer.key,
                    draw=prompt.draw,
                    score=scored.score,
                    extras={name: value for name, value in scored.extras.items() if _fits_a_tag(name, value)},
                    prompt_length=len(prompt_ids),
                    response_length=len(response),
                    truncated=answer.finish_reason == "length",
                    token_checksum=zlib.crc32(response.data),
                    versions=(answer.versions[0], answer.versions[-1]),
                    error=error,
                    timed_out=result.timed_out,
                    timeouts=result.timeouts,
                )
            )
            rows[answer.key] = {
                "prompt": torch.from_numpy(prompt_ids),
                "response": torch.from_numpy(response),
                "rollout_log_probs": torch.tensor(answer.log_probs, dtype=torch.float32),
            }
            if self._plan.config.trainer.schedule == "free":  # else the tag says it all
                rows[answer.key]["versions"] = torch.tensor(answer.versions, dtype=torch.int32)
            if self._plan.config.trainer.dump_prompts:
                rows[answer.key]["record"] = _record(
                    prompt, sibling, answer, scored.score, {"error": error} if error else result.extras
                )
        await self._put(rows)
        return Group(
            draw=prompt.draw,
            row=prompt.row,
            data_source=prompt.data_source,
            prompt_checksum=zlib.crc32(prompt_ids.data),
            tags=tuple(tags),
        )


def _fits_a_tag(name: str, value: Any) -> bool:
    return name == "pred" or all(isinstance(part, Real) for part in (value if isinstance(value, list) else [value]))


def _record(prompt: Prompt, sibling: int, answer: _Answer, score: float, extras: dict[str, Any]) -> Tensor:
    """The answer's line in the dumps, as bytes."""
    line = {
        "draw": prompt.draw,
        "row": prompt.row,
        "sample": sibling,
        "data_source": prompt.data_source,
        "prompt": prompt.text,
        "response": answer.text,
        "ground_truth": prompt.ground_truth,
        "score": score,
        "extras": extras,
        "finish_reason": answer.finish_reason,
    }
    return torch.frombuffer(bytearray(json.dumps(line, default=str).encode()), dtype=torch.uint8)
