"""A learner rank as the driver calls it. One thread computes, so that the event loop can answer meanwhile."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch

from verl_ext.algorithms.sample import Sample
from verl_ext.checkpoint.files import Checksums
from verl_ext.config.settings import LearnerSettings, WeightSettings
from verl_ext.core.episode import EpisodeStore
from verl_ext.core.summaries import Summary, Update
from verl_ext.kernels.threads import set_threads
from verl_ext.learner import persistence
from verl_ext.learner.learner import Learner
from verl_ext.learner.ranks import Ranks
from verl_ext.system.timeline import keep_spans, span, trace_events
from verl_ext.weights.parcels import Pack, Parcel
from verl_ext.weights.sender import Sender

T = TypeVar("T")
_SAMPLED = ["tokens", "trained", "rollout_log_probs"]
_SCORED = ["old_log_probs", "entropy", "ref_log_probs"]


class LearnerWorker:
    _store: EpisodeStore

    def __init__(self, rank: int, gpu: int, threads: int, pack: Pack) -> None:
        self._rank, self._gpu, self._pack = rank, gpu, pack
        self._thread = ThreadPoolExecutor(1, "learner", set_threads, (threads,))
        self._begun = self._ended = 0
        self._loaded: Learner | None = None
        self._snapshots: list[persistence.Snapshot] = []
        self._run = ExitStack()
        """Undoes what the current run has set up."""

    async def connect(self, open_store: Callable[[], EpisodeStore]) -> None:
        self._store = await asyncio.to_thread(open_store)

    async def begin(self, settings: LearnerSettings, host: str, profiles: bool) -> int | None:
        """Begin a run, in place of any earlier one. Rank 0 returns the port at which the ranks meet."""
        await self.close()
        keep_spans(profiles)
        self._run.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        make_deterministic(settings.deterministic)
        self._settings, self._ranks = settings, Ranks(settings.mesh, self._rank, self._gpu)
        return self._ranks.listen(host) if self._rank == 0 and self._ranks.sharded else None

    async def load(
        self, weights: WeightSettings, total_steps: int | None, host: str, port: int | None
    ) -> tuple[list[str], str]:
        """Return notes for the user, and the base model's fingerprint."""
        if port:
            await self._compute(self._ranks.join, host, port)
            self._run.callback(self._ranks.leave)
        self._loaded = learner = await self._compute(Learner, self._settings, self._ranks, total_steps)
        self._sender = await self._compute(Sender, weights, self._pack, learner.policy.parameters)
        self._run.callback(self._sender.close)
        learner.policy.network.kernels.release_memory()
        return learner.policy.network.notes, learner.base_fingerprint

    async def close(self) -> None:
        self._loaded = None
        await self._compute(self._run.close)

    async def restore(self, folder: Path, with_reference: bool) -> None:
        await self._compute(persistence.restore, self._learner, folder, with_reference)

    async def final_rewards(self, group: list[Summary], kl_coefficient: float) -> dict[str, float]:
        samples = await self._read_own_part(group, _SAMPLED)
        rewards = await self._compute(self._learner.final_rewards, samples, kl_coefficient)
        await self._store.put({s.summary.key: {name: s[name].numpy() for name in _SCORED} for s in samples})
        return rewards

    async def update(self, step: int, batch: list[Summary], kl_coefficient: float) -> Update:
        group_filter = self._settings.algorithm.filter
        samples = await self._read_own_part(
            batch, _SAMPLED + (_SCORED if group_filter and group_filter.after_kl else [])
        )
        return await self._compute(self._learner.update, step, batch, samples, kl_coefficient)

    async def log_prob_gap(self, batch: list[Summary]) -> tuple[float, float]:
        return await self._compute(self._learner.log_prob_gap, await self._read_own_part(batch, _SAMPLED))

    async def perturb(self) -> None:
        await self._compute(self._learner.perturb)

    async def publish(self, version: int, checkpoint: Path | None) -> Parcel | None:
        """Offer this rank's shards of the live weights, or of an earlier version in a checkpoint."""

        def send() -> Parcel:
            with span("publish"):
                if checkpoint:
                    return self._sender.send(version, persistence.read_version(self._learner, checkpoint, version))
                return self._sender.send(version, self._learner.policy.weights())

        return await self._compute(send) if self._ranks.owns_shard else None

    async def withdraw(self, oldest_needed: int) -> None:
        self._sender.withdraw(oldest_needed)

    async def snapshot(self, versions: list[int], copied: bool) -> None:
        def take() -> persistence.Snapshot:
            live = self._learner.policy.weights()
            return persistence.Snapshot(self._learner, {own: self._sender.sent(own, live) for own in versions}, copied)

        self._snapshots = [await self._compute(take)]

    async def write_snapshot(self, folder: Path) -> Checksums:
        with span("write checkpoint"):
            return await asyncio.to_thread(self._snapshots.pop().write, folder)

    async def progress(self) -> int | None:
        """A count that rises while it works; None while it is idle."""
        passes = self._loaded.passes if self._loaded else 0
        return self._ended + passes if self._begun > self._ended else None

    async def timeline(self, name: str, since: float) -> list[dict[str, Any]]:
        return trace_events(name, since)

    @property
    def _learner(self) -> Learner:
        assert self._loaded, "The models have not been loaded."
        return self._loaded

    async def _compute(self, function: Callable[..., T], *arguments: Any) -> T:
        self._begun += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(function, *arguments))
        finally:
            self._ended += 1

    async def _read_own_part(self, batch: list[Summary], columns: list[str]) -> list[Sample]:
        own = self._learner.own_part(batch)
        return list(map(Sample, own, await self._store.get([episode.key for episode in own], columns)))


def make_deterministic(wanted: bool) -> None:
    torch.use_deterministic_algorithms(wanted)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
