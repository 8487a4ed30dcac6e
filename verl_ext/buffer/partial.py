"""The replay buffer of partial rollouts, which keeps draws open from one step to the next.

`collect` plays round after round. In each, it waits for one call for every running draw, which returns the group
if that ended in the round. `Window` then says which draws to open, and whether the step is over.
"""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from verl_ext.algorithms.group_filter import Verdict
from verl_ext.buffer.batch import Batch
from verl_ext.buffer.limits import accepts_short_batch, require_few_failures
from verl_ext.buffer.replay import Judge
from verl_ext.buffer.window import Window
from verl_ext.config.settings import BufferSettings
from verl_ext.core.errors import WorkerLost
from verl_ext.core.progress import OpenDraw, Progress
from verl_ext.core.summaries import Group
from verl_ext.system.concurrency import together


class Rollout(Protocol):
    """A draw's group on some rollout worker, which samples only as many rounds as it is told to."""

    row: int
    answers_key: str | None
    """Where the store has the answers as they were last saved. The caller clears each such key."""

    async def advance(self, rounds: int) -> Group | None:
        """Let the episodes sample up to this many rounds in all. Return None as soon as one needs more.

        If none does, store the episodes, save their answers, and return the group.
        """

    async def save(self, rounds: int) -> None:
        """Wait until every episode has ended or has used up its rounds, and save the answers."""

    async def abort(self) -> None:
        """End the episodes, and clear whatever they have stored and not returned."""


class Source(Protocol):
    """Where the buffer gets its groups."""

    def open(self, draw: int, restored: OpenDraw | None) -> Rollout:
        """Return a new rollout, or one that goes on from a checkpoint."""

    async def clear(self, keys: list[str]) -> None: ...

    def take_waste(self) -> dict[str, int]: ...


@dataclass(frozen=True)
class _Ending:
    group: Group
    verdict: Verdict


_Outcome = _Ending | Exception | None
"""What a round brought for a draw. None means that it goes on."""


@dataclass
class _Draw:
    """A draw that is running, or whose `group` waits for a batch."""

    rollout: Rollout
    rounds: int = 0
    """The rounds that it has played, not counting one that has been begun early."""
    next_round: asyncio.Task[_Outcome] | None = None
    group: Group | None = None
    is_saved: bool = False


def window_for(settings: BufferSettings, progress: Progress, end: int | None = None) -> Window:
    return Window(
        step=progress.step + 1,
        next_draw=progress.next_draw,
        quota=settings.data.train_batch_size,
        size=settings.partial_groups,
        carry=settings.trainer.partial_carry,
        cap=settings.draw_cap,
        end=end,
        opened_in={open_draw.draw: open_draw.step for open_draw in progress.open_draws},
    )


class PartialBuffer:
    """Collects batches from a window of open draws. All the rounds of one `collect` must have the same weights."""

    def __init__(
        self, settings: BufferSettings, source: Source, judge: Judge, progress: Progress, end: int | None
    ) -> None:
        self._settings, self._source, self._judge = settings, source, judge
        self._window = window_for(settings, progress, end)
        self._window.has_run_out = progress.has_run_out_of_draws
        self._restored = progress.open_draws
        self._draws: dict[int, _Draw] = {}
        self._unneeded_keys: list[str] = []
        self._answers_keys: dict[str, int] = {}
        """Each key of saved answers, with the last step whose checkpoint needs it."""
        self._note_saved(progress.open_draws, progress.step)
        self.batch = Batch(settings)
        """The batch that is being collected."""

    def describe(self) -> str:
        window = self._window
        quota = self._settings.data.train_batch_size
        dropped = self.batch.counts["prompts_examined"]
        return f"{len(window.kept)} of {quota} groups kept, {dropped} dropped; waiting for draws {window.running[:8]}"

    async def collect(self, trained_step: int) -> Batch | None:
        """Return the next batch, or None if the last epoch ends first. The caller clears the batch's keys.

        `trained_step` is the earliest step for which a checkpoint may still be written.
        """
        self.batch = batch = Batch(self._settings)
        try:
            if self._restored:
                await self._restore()
            if is_filled := await self._fill_batch():
                batch.open_draws = await self._save_open_draws()
                batch.has_run_out_of_draws = self._window.has_run_out
            else:
                self._unneeded_keys += batch.keys
            self._window.step += 1
            await self._clear_unneeded(trained_step)
        except BaseException:
            self._unneeded_keys += batch.keys  # `close` clears them
            raise
        batch.score_failed_groups()
        batch.counts.update(self._source.take_waste())
        return batch if is_filled else None

    async def close(self) -> None:
        """End the open draws. Their saved answers stay, for the last checkpoint."""
        if rounds := [entry.next_round for entry in self._draws.values() if entry.next_round]:
            for task in rounds:
                task.cancel()
            await asyncio.wait(rounds)
        await together(entry.rollout.abort() for entry in self._draws.values())
        for entry in self._draws.values():
            self._unneeded_keys += entry.group.keys if entry.group else []
        self._draws.clear()
        await self._clear_unneeded(trained_step=0)

    async def clear_answers(self) -> None:
        """Clear the saved answers, once no further checkpoint will be written."""
        await self._source.clear(list(self._answers_keys))
        self._answers_keys.clear()

    async def _restore(self) -> None:
        """Play the checkpoint's last round again. Its answers are saved, so this only shows which draws had ended."""
        for restored in self._restored:
            self._draws[restored.draw] = _Draw(self._source.open(restored.draw, restored), restored.rounds - 1)
        self._restored = ()
        await self._play_round()

    async def _fill_batch(self) -> bool:
        """Play rounds until the batch is decided. Return False if the data runs out first."""
        window, batch = self._window, self.batch
        while not window.is_ready:
            for draw in window.open_draws():
                self._draws[draw] = _Draw(self._source.open(draw, None))
            if window.running:
                await self._play_round()
                await self._source.clear(self._unneeded_keys)
                self._unneeded_keys = []
                continue
            at_cap = window.at_cap
            self._take_kept()
            if not at_cap or accepts_short_batch(batch, self._settings):
                return at_cap
            self._unneeded_keys += batch.skip()
        self._take_kept()
        return True

    def _take_kept(self) -> None:
        for draw in self._window.take():
            group = self._draws.pop(draw).group
            assert group
            self.batch.add(group, Verdict.KEPT)
        require_few_failures(self.batch)

    async def _play_round(self) -> None:
        """Play one round of every running draw, and judge those that end in it, in draw order."""
        window = self._window
        running = {draw: self._draws[draw] for draw in window.running}
        finished: asyncio.Queue[int] = asyncio.Queue()
        for draw, entry in running.items():
            task = entry.next_round = entry.next_round or self._start_round(entry)
            task.add_done_callback(lambda _, draw=draw: finished.put_nowait(draw))  # type: ignore[misc]
        outcomes: dict[int, _Outcome] = {}
        going_on: list[int] = []  # and not yet in their next round
        dropped, is_last_round_possible = 0, True
        while len(outcomes) < len(running):
            entry = running[draw := await finished.get()]
            assert entry.next_round
            outcomes[draw] = outcome = entry.next_round.result()
            entry.next_round, entry.rounds, entry.is_saved = None, entry.rounds + 1, outcome is not None
            if isinstance(outcome, WorkerLost):  # unlike other errors, this cannot wait for the round's end
                raise outcome
            if outcome is None:
                going_on.append(draw)
            elif isinstance(outcome, _Ending):
                dropped += outcome.verdict is not Verdict.KEPT
            is_last_round_possible = is_last_round_possible and window.may_end_with_round(going_on, dropped)
            while going_on and not is_last_round_possible:
                entry = running[going_on.pop()]
                entry.next_round = self._start_round(entry)
        for draw in running:
            self._record(draw, outcomes[draw])

    def _start_round(self, entry: _Draw) -> asyncio.Task[_Outcome]:
        async def play() -> _Outcome:
            try:
                entry.group = await entry.rollout.advance(entry.rounds + 1)
                if entry.group is None:
                    return None
                self._note_key(entry)
                return _Ending(entry.group, self._judge(entry.group, None))
            except Exception as error:
                return error  # it is raised in draw order

        return asyncio.create_task(play())

    def _record(self, draw: int, outcome: _Outcome) -> None:
        if isinstance(outcome, Exception):
            raise outcome
        if outcome is None:
            return
        self._window.record(draw, is_kept=outcome.verdict is Verdict.KEPT)
        if outcome.verdict is Verdict.KEPT:
            return
        answers_key = self._draws.pop(draw).rollout.answers_key
        assert answers_key
        del self._answers_keys[answers_key]
        self._unneeded_keys += [*outcome.group.keys, answers_key]
        self.batch.add(outcome.group, outcome.verdict)
        if self.batch.counts["prompts_examined"] >= self._settings.data.train_batch_size:
            require_few_failures(self.batch, other_answers=len(self._window.kept) * len(outcome.group.episodes))

    async def _save_open_draws(self) -> tuple[OpenDraw, ...]:
        """Wait until the episodes have stopped, and put their answers where a new worker or a checkpoint finds them."""

        async def save(entry: _Draw) -> None:
            assert not entry.next_round, "A round was begun that belongs to the next step."
            await entry.rollout.save(entry.rounds)
            entry.is_saved = True
            self._note_key(entry)

        await together(save(entry) for entry in self._draws.values() if not entry.is_saved)
        open_draws = []
        for draw, step in self._window.opened_in.items():
            rollout, rounds = self._draws[draw].rollout, self._draws[draw].rounds
            assert rollout.answers_key
            open_draws.append(OpenDraw(draw=draw, row=rollout.row, step=step, rounds=rounds, key=rollout.answers_key))
        self._note_saved(tuple(open_draws), self._window.step)
        return tuple(open_draws)

    def _note_key(self, entry: _Draw) -> None:
        """Remember a new key of answers. No checkpoint needs it, unless the draw is still open at the step's end."""
        assert entry.rollout.answers_key
        self._answers_keys[entry.rollout.answers_key] = -1

    def _note_saved(self, open_draws: tuple[OpenDraw, ...], step: int) -> None:
        self._answers_keys |= {open_draw.key: step for open_draw in open_draws}

    async def _clear_unneeded(self, trained_step: int) -> None:
        outdated = [key for key, last_step in self._answers_keys.items() if last_step < trained_step]
        await self._source.clear(self._unneeded_keys + outdated)
        self._unneeded_keys = []
        for key in outdated:
            del self._answers_keys[key]
