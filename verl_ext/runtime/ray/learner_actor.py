"""Ray's shell around a learner rank. One thread computes, so that the event loop can answer meanwhile."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from verl_ext.algorithms.sample import Sample
from verl_ext.checkpoint.files import Checksums
from verl_ext.checkpoint.shards import Shard
from verl_ext.config.plan import Plan
from verl_ext.core.records import Tag, Update
from verl_ext.learner import persistence
from verl_ext.learner.learner import Learner, configure_torch
from verl_ext.learner.ranks import Ranks
from verl_ext.models.loading import release_freed_memory
from verl_ext.runtime.ray import object_store as weights
from verl_ext.runtime.ray.store import QueueAddress, Store
from verl_ext.system.timeline import keep_spans, span, trace_events
from verl_ext.user_code.files import UserCode
from verl_ext.weights.shared_memory import SharedWeights, can_share, share

T = TypeVar("T")
_ANSWER = ["prompt", "response", "rollout_log_probs"]
_SCORED = ["old_log_probs", "entropy", "ref_log_probs"]
_DUMP_CHUNK = 1024


class LearnerActor:
    _learner: Learner
    _ranks: Ranks
    _shared: SharedWeights | None

    def __init__(self) -> None:
        self._thread, self._begun, self._ended = ThreadPoolExecutor(1, "learner"), 0, 0
        self._lifetime = ExitStack()

    async def connect(self, address: QueueAddress) -> None:
        self._store = await asyncio.to_thread(Store, address)

    async def take_seat(self, plan: Plan, rank: int, gpu: int, threads: int, host: str) -> int | None:
        """Begin a run, in place of any earlier one. Rank 0 returns the port at which the ranks meet."""
        vars(self).pop("_learner", None)
        self._shared = None
        self._lifetime.close()
        keep_spans(bool(plan.config.trainer.profile_steps))
        if earlier := vars(self).get("_ranks"):
            await self._compute(earlier.leave)
        await self._compute(configure_torch, plan, threads)
        self._ranks, self._published = Ranks(plan, rank, gpu), dict[int, list[Any]]()
        return self._ranks.listen(host) if rank == 0 and self._ranks.sharded else None

    async def load(
        self, plan: Plan, code: dict[str, UserCode], total_steps: int | None, host: str, port: int | None, nodes: int
    ) -> tuple[list[str], str]:
        """Return notes for the user, and the base model's fingerprint."""
        if port:
            await self._compute(self._ranks.join, host, port)
        self._learner = await self._compute(Learner, plan, self._ranks, code, total_steps)
        if can_share(plan, nodes):
            self._shared = await self._compute(share, self._learner.policy.parameters, plan, self._lifetime)
            release_freed_memory()
        return self._learner.policy.notes, self._learner.base_fingerprint

    async def restore(self, folder: Path, with_reference: bool) -> None:
        await self._compute(persistence.restore, self._learner, folder, with_reference)

    async def final_rewards(self, tags: list[Tag], kl_coefficient: float) -> dict[str, float]:
        samples = await self._read_share(tags, _ANSWER)
        rewards = await self._compute(self._learner.final_rewards, samples, kl_coefficient)
        await self._store.put({sample.tag.key: {name: sample[name] for name in _SCORED} for sample in samples})
        return rewards

    async def log_prob_gap(self, tags: list[Tag]) -> tuple[float, float]:
        return await self._compute(self._learner.log_prob_gap, await self._read_share(tags, _ANSWER))

    async def perturb(self) -> None:
        await self._compute(self._learner.perturb)

    async def update(self, step: int, tags: list[Tag], kl_coefficient: float) -> Update:
        samples = await self._read_share(tags, _ANSWER + _SCORED * self._learner.plan.filter_needs_kl)
        return await self._compute(self._learner.update, step, tags, samples, kl_coefficient)

    async def publish(self, number: int, oldest_needed: int, checkpoint: Path | None) -> list[Any]:
        """Offer the engines this rank's shards of the live weights, or of an earlier version in a checkpoint."""
        await self.withdraw(oldest_needed)
        if self._shared and not checkpoint:
            return [self._shared]
        if self._ranks.owns_shard:
            self._published[number] = await self._compute(self._put, number, checkpoint)
        return self._published.get(number, [])

    async def withdraw(self, oldest_needed: int) -> None:
        self._published = {kept: buckets for kept, buckets in self._published.items() if kept >= oldest_needed}

    async def dump_text(self, keys: list[str], training: bool) -> str:
        lines, advantages = [], self._learner.advantages
        columns = ["record"] + ["versions"] * (training and self._learner.plan.config.trainer.schedule == "free")
        for start in range(0, len(keys), _DUMP_CHUNK):
            chunk = keys[start : start + _DUMP_CHUNK]
            for key, row in zip(chunk, await self._store.get(chunk, columns), strict=True):
                outcome: dict[str, Any] = (
                    {"advantage": advantages.get(key), "kept": key in advantages} if training else {}
                )
                if "versions" in row:
                    outcome["versions"] = row["versions"].tolist()
                lines.append(json.dumps(json.loads(row["record"].numpy().tobytes()) | outcome) + "\n")
        return "".join(lines)

    async def snapshot(self, versions: list[int], copied: bool) -> None:
        self._snapshot = await self._compute(
            lambda: persistence.Snapshot(self._learner, {number: self._version(number) for number in versions}, copied)
        )

    async def write_snapshot(self, folder: Path) -> Checksums:
        with span("write checkpoint"):
            return await asyncio.to_thread(vars(self).pop("_snapshot").write, folder)

    async def progress(self) -> int | None:
        return self._ended + self._learner.passes if self._begun > self._ended else None

    async def timeline(self, name: str, since: float) -> list[dict[str, Any]]:
        return trace_events(name, since)

    async def _compute(self, function: Callable[..., T], *arguments: Any) -> T:
        self._begun += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(function, *arguments))
        finally:
            self._ended += 1

    async def _read_share(self, tags: list[Tag], columns: list[str]) -> list[Sample]:
        own = self._learner.share(tags)
        return list(map(Sample, own, await self._store.get([tag.key for tag in own], columns)))

    def _put(self, number: int, checkpoint: Path | None) -> list[Any]:
        learner = self._learner
        with span("publish"):
            shards = persistence.read_version(learner, checkpoint, number) if checkpoint else learner.policy.weights()
            return weights.put_shards(shards, learner.plan)

    def _version(self, number: int) -> dict[str, Shard]:
        live = self._learner.policy.weights()
        published = weights.get_shards(self._published.get(number, []))
        return {name: live[name]._replace(values=values) for name, values in published.items()}
