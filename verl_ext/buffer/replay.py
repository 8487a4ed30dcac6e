"""The replay buffer: it starts draws, admits their groups in draw order, and clears the keys of all the others.

Each draw is a task, which waits for its group and then wakes `collect`. `collect` moves the cursor as far as the
finished draws allow, starts more draws, and sleeps again. `Admission` does the counting for both.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from verl_ext.algorithms.group_filter import Verdict
from verl_ext.buffer.admission import Admission
from verl_ext.buffer.batch import Batch
from verl_ext.buffer.limits import accepts_short_batch, require_few_failures
from verl_ext.config.settings import BufferSettings
from verl_ext.core.errors import WorkerLost
from verl_ext.core.summaries import Group

_CLEAR_AT = 2048  # unneeded keys are cleared in bulk, once there are this many
Judge = Callable[[Group, list[float] | None], Verdict]
"""The filter. It gets a group, and the rewards after the KL penalty if it goes by those."""


class Source(Protocol):
    """Where the buffer gets its groups: the rollout workers, the learners and the store, as the driver sees them."""

    async def produce(self, draw: int, transcribe: bool) -> Group:
        """Generate, score and store a group. If cancelled, it leaves no key behind."""

    async def final_rewards(self, group: Group) -> list[float]:
        """Return each counted episode's reward after the KL penalty, which the learners compute."""

    async def clear(self, keys: list[str]) -> None:
        """Delete these keys from the store."""

    def take_waste(self) -> dict[str, int]:
        """Return and reset the counts `tokens_wasted` by cancelled draws and `draws_redone` after a worker's death."""


@dataclass
class _Draw:
    """A draw that has been started, and that the cursor has not passed. `outcome` is None until it finishes."""

    task: asyncio.Task[None]
    group: Group | None = None
    outcome: Verdict | Exception | None = None


class ReplayBuffer:
    """Collects batches for the trainer. It keeps draws running, has each group judged, and admits them in draw order.

    Errors are held back until the cursor reaches their draw, so that how far the workers ran ahead cannot affect a run.
    """

    def __init__(self, settings: BufferSettings, source: Source, judge: Judge, cursor: int, end: int | None) -> None:
        self._settings = settings
        self._source = source
        self._judge = judge
        self._carry_over = settings.trainer.has_free_schedule
        """Whether draws past the cursor are kept for the next batch. Otherwise they are cancelled, and done again."""
        self._batch_start = cursor
        self._admission = Admission(
            cursor=cursor,
            quota=settings.data.train_batch_size,
            cap=settings.draw_cap,
            end=end,
            group_capacity=settings.group_capacity,
            filtering=settings.algorithm.filter_groups.enable,
        )
        self._draws: dict[int, _Draw] = {}
        self._unneeded_keys: list[str] = []
        self._oldest_version = 0
        self._changed = asyncio.Event()
        self.batch = Batch(settings)
        """The batch that is being collected."""

    def describe(self) -> str:
        return f"{self.batch.describe()}; waiting for draws {sorted(self._admission.running)[:8]}"

    def reconsider(self) -> None:
        """Wake `collect`, because its `batches_ahead` now gives another answer."""
        self._changed.set()

    async def collect(self, oldest_version: int = 0, batches_ahead: Callable[[], int] = lambda: 0) -> Batch | None:
        """Return the next batch, or None if the last epoch ends first. The caller clears the batch's keys.

        Groups sampled by weights older than `oldest_version` are generated again. `batches_ahead` says how many later
        batches may already be started.
        """
        self.batch = batch = Batch(self._settings)
        self._oldest_version = oldest_version
        admission = self._admission
        self._batch_start = admission.cursor
        for draw, entry in list(self._draws.items()):
            if entry.outcome and self._discard_if_stale(entry):
                admission.redo(draw)
                self._start(draw)
        try:
            while True:  # this repeats only if the draws up to the cap are skipped
                await self._fill_batch(batches_ahead)
                done = admission.full or (admission.at_cap and self._accepts_short_batch())
                ran_out = not admission.full and not admission.at_cap
                if not self._carry_over or ran_out:
                    await self._cancel_all()
                admission.next_batch(self._carry_over)
                if ran_out:
                    self._unneeded_keys += batch.keys
                if done or ran_out:
                    await self._clear_unneeded()
                    batch.score_failed_groups()
                    batch.counts.update(self._source.take_waste())
                    return batch if done else None
        except BaseException:
            self._unneeded_keys += batch.keys  # `close` clears them
            raise

    async def close(self) -> None:
        await self._cancel_all()
        await self._clear_unneeded()

    async def _fill_batch(self, batches_ahead: Callable[[], int]) -> None:
        """Add groups to the batch until it is full, the cap is reached or the data has run out."""
        admission = self._admission
        while True:
            self._changed.clear()
            for draw in admission.advance():
                self._examine(self._draws.pop(draw))
            if admission.decided:
                require_few_failures(self.batch)
                return
            if not self._carry_over:
                for draw in admission.surplus():
                    self._draws[draw].task.cancel()
            for draw in admission.launch(batches_ahead()):
                self._start(draw)
            if len(self._unneeded_keys) >= _CLEAR_AT:
                await self._clear_unneeded()
            await self._changed.wait()
            for entry in self._draws.values():
                if isinstance(entry.outcome, WorkerLost):  # unlike other errors, this cannot wait for the cursor
                    raise entry.outcome

    def _start(self, draw: int) -> None:
        self._draws[draw] = _Draw(asyncio.create_task(self._produce(draw)))

    async def _produce(self, draw: int) -> None:
        entry = self._draws[draw]
        dumped = self._settings.trainer.dumped_groups
        # Only a batch's first draws are dumped, but a draw that carries over may be among the first of a later batch.
        transcribe = draw - self._batch_start < dumped or (self._carry_over and dumped > 0)
        try:
            while entry.group is None or self._discard_if_stale(entry):
                entry.group = await self._source.produce(draw, transcribe)
            rewards_after_kl = None
            if self._settings.algorithm.filters_after_kl and entry.group.included_episodes:
                rewards_after_kl = await self._source.final_rewards(entry.group)
            entry.outcome = self._judge(entry.group, rewards_after_kl)
        except Exception as error:
            entry.outcome = error  # it is raised only if the cursor reaches this draw
        if draw in self._admission.running:
            self._admission.record(draw, passed=entry.outcome is Verdict.KEPT)
        self._changed.set()

    def _discard_if_stale(self, entry: _Draw) -> bool:
        """Discard the draw's group if any token comes from weights that are too old. Return True if discarded."""
        if not entry.group or all(
            episode.versions[0] >= self._oldest_version for episode in entry.group.included_episodes
        ):
            return False
        self.batch.counts["draws_redone"] += 1
        self._discard(entry)
        return True

    def _discard(self, entry: _Draw) -> None:
        if entry.group:
            self.batch.counts["tokens_wasted"] += entry.group.tokens
            self._unneeded_keys += entry.group.keys
            entry.group = None

    def _examine(self, entry: _Draw) -> None:
        if isinstance(entry.outcome, Exception):
            raise entry.outcome
        assert entry.group is not None and entry.outcome is not None
        self.batch.add(entry.group, entry.outcome)
        if entry.outcome is not Verdict.KEPT:
            self._unneeded_keys += entry.group.keys
        if self.batch.counts["prompts_examined"] >= self._settings.data.train_batch_size:
            require_few_failures(self.batch)

    def _accepts_short_batch(self) -> bool:
        if accepts_short_batch(self.batch, self._settings):
            return True
        self._unneeded_keys += self.batch.skip()
        return False

    async def _cancel_all(self) -> None:
        entries = list(self._draws.values())
        for entry in entries:
            if not entry.task.cancelling():  # a second cancellation would interrupt its clean-up
                entry.task.cancel()
        if entries:
            await asyncio.wait([entry.task for entry in entries])
        self._draws.clear()
        for entry in entries:
            self._discard(entry)

    async def _clear_unneeded(self) -> None:
        keys = list(self._unneeded_keys)
        await self._source.clear(keys)
        del self._unneeded_keys[: len(keys)]  # more may have been added during the await
