"""A rollout worker: it generates and scores a task's group of episodes, and puts them in the store.

The driver waits in one `play` call for each draw, many at once. `play` waits for the draw's episodes, and then for the
store. The episodes wait for the engine, the user's code and the scorer. `abort` cancels them, and `play` then returns
`Aborted`. `pause` and `load_weights` may come at any time; `policy.py` says how a running answer continues after them.

A partial rollout takes the place of `play` with `open`, one `advance` for each round, and a `save` at each step's end.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import torch

from verl_ext.checkpoint.migrations.records import settle_recorded_failures
from verl_ext.config.settings import RolloutSettings
from verl_ext.core.cache_usage import CacheUsage
from verl_ext.core.episode import Episode, EpisodeStore
from verl_ext.core.redaction import remember
from verl_ext.core.seeding import derive_seed
from verl_ext.core.stored_answers import read_answers, write_answers
from verl_ext.core.summaries import Aborted, Attempt, Group, Unfinished
from verl_ext.core.task import Task
from verl_ext.data.tokenizer import shared_tokenizer, stop_token_ids
from verl_ext.data.vision_families import placeholder_ids
from verl_ext.engines import start_engine
from verl_ext.environments.base import Environment
from verl_ext.environments.choice import start_environment
from verl_ext.environments.replay import with_record
from verl_ext.rewards.failures import settle_failures
from verl_ext.rewards.model_worker import RewardModelWorker
from verl_ext.rewards.scorer import Scorer
from verl_ext.rollout.groups import summarise, with_thumbnails
from verl_ext.rollout.images import image_columns, require_readable, with_images_key
from verl_ext.rollout.partial import OpenGroup, free_sessions_on_demand
from verl_ext.rollout.policy import PausableEngine, RecordingPolicy, Sampler
from verl_ext.system.activity import ActivityMonitor, bounded_waits
from verl_ext.system.concurrency import together
from verl_ext.system.conditions import machine_conditions
from verl_ext.system.timeline import set_span_recording, trace_events
from verl_ext.weights.broadcast import Listener, Transmission
from verl_ext.weights.pair_groups import device_identity
from verl_ext.weights.shards import Bucket, WeightShards, whole_buckets


class RolloutWorker:
    """Owns one engine, an environment and a scorer. The driver calls its methods, in an actor or in its own process."""

    _store: EpisodeStore
    _environment: Environment

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._work_done = 0
        """The episodes finished and the weight buckets loaded. It only serves to show `progress`."""
        self._switching_weights = False
        self._running_groups: dict[int, asyncio.Task[Any]] = {}
        """The task that runs each attempt's episodes, by the attempt's ticket."""
        self._open_groups: dict[int, OpenGroup] = {}
        """The partial rollouts among them."""
        self._activity = ActivityMonitor()
        self._cleanup = AsyncExitStack()
        """The clean-up of everything that the current run has set up."""

    async def connect(self, open_store: Callable[[], EpisodeStore]) -> None:
        self._store = await asyncio.to_thread(open_store)

    async def load(
        self, settings: RolloutSettings, profiling: bool = False, reward_pool: Sequence[RewardModelWorker] = ()
    ) -> list[str]:
        """Start the engine and the scoring, replacing any earlier ones. Return the engine's notes for the user.

        `profiling` records spans for `timeline`. Without a `reward_pool`, this worker hosts any reward model itself.
        """

        async def start_models() -> None:
            self._engine = PausableEngine(await start_engine(settings.engine, self._threads))
            self._cleanup.push_async_callback(self._engine.engine.close)
            if self._reward_model and settings.reward.model:  # after vLLM has measured the free GPU memory
                await self._reward_model.load(settings.reward.model)

        async def prepare_environment() -> None:
            self._tokenizer = shared_tokenizer(settings.engine.model)
            self._scorer = Scorer(settings.reward, [self._reward_model] if self._reward_model else reward_pool)
            self._environment = await start_environment(settings, self._tokenizer, self._scorer, self._cleanup)

        await self.close()
        set_span_recording(profiling)
        remember(settings.secrets)
        hosts_reward_model = settings.reward.model and not reward_pool and not settings.trainer.replay_episodes
        self._settings = settings
        self._reward_model = RewardModelWorker(self._threads) if hosts_reward_model else None
        self._listener = Listener(torch.device(settings.engine.device))
        self._cleanup.callback(self._listener.close)
        await together([prepare_environment(), start_models()])
        model_stop_ids = () if settings.engine.ignore_eos else stop_token_ids(settings.engine.model, self._tokenizer)
        self._stop_ids = tuple(sorted({*model_stop_ids, *settings.engine.stop_token_ids}))
        self._banned_ids = placeholder_ids(settings.engine.model)
        if settings.agent and settings.trainer.has_partial_schedule:
            freeing = asyncio.create_task(free_sessions_on_demand(self._open_groups.values()))
            self._cleanup.callback(freeing.cancel)
        return self._engine.engine.notes

    async def close(self) -> None:
        running = list(self._running_groups.values())
        for ticket in list(self._running_groups):
            await self.abort(ticket)
        if running:  # so that their environments are released
            await asyncio.wait(running, timeout=5)
        await self._cleanup.aclose()

    async def play(self, task: Task, attempt: Attempt) -> Group | Aborted:
        """Generate and score a task's group. Validation episodes are not stored, since nothing is learned from them."""
        policies = self._policies(task, attempt, RecordingPolicy)
        running = self._running_groups[attempt.ticket] = asyncio.create_task(self._play_all(task, policies))
        try:
            await asyncio.wait([running])
        finally:
            self._running_groups.pop(attempt.ticket, None)
            running.cancel()
        if running.cancelled():
            return Aborted(sum(policy.tokens_sampled for policy in policies))
        running.result()  # raises the error of a failed episode
        return await self._conclude(task, attempt, policies)

    async def open(self, task: Task, attempt: Attempt, answers_key: str | None) -> None:
        """Begin a partial rollout, which samples nothing until `advance`. `answers_key` names what it has so far."""
        saved = await read_answers(self._store, answers_key) if answers_key else None
        group = self._open_groups[attempt.ticket] = OpenGroup(task, attempt, self._settings.partial_tokens, saved)
        group.start(self._play_all(task, self._policies(task, attempt, group.new_policy)))
        self._running_groups[attempt.ticket] = group.playing

    async def advance(self, ticket: int, rounds: int) -> Group | Unfinished | Aborted:
        """Let a partial rollout have so many rounds in all. Return its group, unless it needs more."""
        group = self._open_groups.get(ticket)
        has_ended = group and await group.advance(rounds)
        if not group or group.playing.cancelled():
            return Aborted(0)
        if not has_ended:
            return Unfinished(sum(not policy.has_ended for policy in group.policies))
        await self.abort(ticket)  # only to forget it
        summary = await self._conclude(group.task, group.attempt, group.policies)
        await self._save(group, rounds)
        return replace(summary, unused_tokens=group.unused_tokens)

    async def save(self, ticket: int, rounds: int) -> Aborted | None:
        """Wait until a partial rollout has used up so many rounds, and store its answers."""
        if group := self._open_groups.get(ticket):
            await group.finish_rounds(rounds)
        if not group or group.playing.cancelled():
            return Aborted(0)
        await self._save(group, rounds)
        return None

    async def abort(self, ticket: int) -> None:
        self._open_groups.pop(ticket, None)
        if running := self._running_groups.pop(ticket, None):
            running.cancel()

    async def pause(self) -> None:
        """Stop generating until the next `load_weights`, and free what memory the settings allow."""
        self._switching_weights = True
        await self._engine.pause()
        if self._settings.engine.free_cache_engine:
            await self._engine.engine.sleep()
        if self._reward_model:
            await self._reward_model.sleep()
        self._switching_weights = False

    async def load_weights(self, version: int, source: list[WeightShards] | Transmission) -> None:
        def counted(buckets: Iterable[Bucket]) -> Iterator[Bucket]:
            for bucket in buckets:
                self._work_done += 1
                yield bucket

        self._switching_weights = True
        buckets = self._listener.buckets(source) if isinstance(source, Transmission) else whole_buckets(source)
        try:
            await self._engine.load_weights(version, counted(buckets))
        except BaseException:
            self._listener.close()  # otherwise the learners would wait for this worker
            raise
        if self._reward_model:
            await self._reward_model.wake()
        self._switching_weights = False

    async def device(self) -> str | None:
        return device_identity(torch.device(self._settings.engine.device))

    async def conditions(self) -> tuple[dict[str, str], str | None]:
        """Describe this machine, and give the reason if the engine is not batch-invariant on it."""
        return machine_conditions(self._settings.engine.device), self._engine.engine.invariance_problem

    async def usage(self) -> CacheUsage:
        return self._engine.engine.usage.take()

    async def is_active(self) -> bool:
        return self._activity.was_busy()

    async def progress(self) -> int | None:
        """Return a count that rises while the worker works, or None if it is idle or only waits for the user's code."""
        has_work = len(self._running_groups) > sum(group.is_idle for group in self._open_groups.values())
        is_generating = has_work and self._engine.running.is_set() and not bounded_waits.count
        if self._switching_weights or is_generating:
            return self._engine.engine.tokens_generated + self._work_done
        return None

    async def timeline(self, name: str, since: float) -> list[dict[str, Any]]:
        return trace_events(name, since)

    def _policies(
        self, task: Task, attempt: Attempt, new_policy: Callable[[Sampler, str, int], RecordingPolicy]
    ) -> list[RecordingPolicy]:
        """Return each sibling's policy, and then the policy for ReMax's greedy answer if one is needed.

        A task whose prompt was dropped gets none.
        """
        if not task.token_ids:
            return []
        settings = self._settings
        stream = "validation" if attempt.validation else "sample"
        group = settings.validation if attempt.validation else settings.training
        sampling = replace(group.sampling, stop_ids=self._stop_ids, banned_ids=self._banned_ids)
        priority = -1 if attempt.validation else task.draw  # Lower goes first, and the trainer waits for validation.
        setup_seed = derive_seed(settings.trainer.seed, "set-up", stream, task.draw)
        sampler = Sampler(self._engine, sampling, tuple(settings.engine.stop), self._tokenizer, priority, setup_seed)
        policies = [
            new_policy(sampler, key, derive_seed(settings.engine.seed, stream, task.draw, sibling))
            for sibling, key in enumerate(attempt.keys(group.size))
        ]
        if not (policies and settings.greedy_baseline) or attempt.validation:
            return policies
        greedy_sampler = replace(sampler, sampling=replace(sampling, temperature=0, records_mask=False))
        greedy_seed = derive_seed(settings.engine.seed, task.draw)
        return [*policies, new_policy(greedy_sampler, f"{attempt.ticket}/greedy", greedy_seed)]

    async def _conclude(self, task: Task, attempt: Attempt, policies: Sequence[RecordingPolicy]) -> Group:
        """Store a group whose episodes have all been played, and return what the driver gets of it."""
        settings = self._settings
        keys = attempt.keys((settings.validation if attempt.validation else settings.training).size)
        episodes = {key: policy.episode for key, policy in zip(keys, policies, strict=False)}
        if task.record and settings.trainer.replay_episodes:
            settle_recorded_failures(task.record, list(episodes.values()))
        else:
            settle_failures(list(episodes.values()), settings.reward, attempt.validation)
        has_images = not attempt.validation and await self._put(episodes, attempt.images_key)
        with_versions = settings.trainer.mixes_versions and not attempt.validation
        baseline = policies[-1].episode.reward if len(policies) > len(keys) else None
        summary = summarise(task, episodes, attempt.transcribe, with_versions, baseline, settings.teacher_key)
        if has_images:
            summary = with_images_key(summary, attempt.images_key)
        summary = await with_thumbnails(summary, task, episodes.values())
        if not settings.trainer.record_episodes:
            return summary
        return with_record(summary, task, {policy.seed: policy.episode for policy in policies})

    async def _save(self, group: OpenGroup, rounds: int) -> None:
        await write_answers(self._store, group.attempt.answers_key(rounds), group.encoded_answers())

    async def _put(self, episodes: dict[str, Episode], images_key: str) -> bool:
        """Store the episodes that are not left out, and their images. Return whether there were any images."""
        included = {key: episode for key, episode in episodes.items() if not episode.reward.left_out}
        is_frozen = not self._settings.engine.model.trains_tower
        images = await image_columns(included.values(), self._engine.engine, is_frozen)
        columns = {key: episode.columns() for key, episode in included.items()}
        await self._store.put(columns | ({images_key: images} if images else {}))
        return bool(images)

    async def _play_all(self, task: Task, policies: list[RecordingPolicy]) -> None:
        async def play(policy: RecordingPolicy) -> None:
            await policy.play(self._environment, task)
            self._work_done += 1

        if policies:
            await require_readable(task, bool(self._settings.engine.model.reads_images))
        await together(map(play, policies))
        await self._scorer.complete(policy.episode for policy in policies)
