"""When and how checkpoints are written."""

import asyncio
import copy
import logging
import math
import os
import shutil
import time
from pathlib import Path

from verl_ext.checkpoint import manifest, names
from verl_ext.checkpoint.export import ensure_export
from verl_ext.checkpoint.manifest import State
from verl_ext.config.plan import Plan
from verl_ext.core.errors import RunError, UserError, WorkerLost
from verl_ext.run.stop import StopRequest
from verl_ext.runtime.learners import Learners
from verl_ext.system.timeline import span
from verl_ext.tracking.tracker import Tracker

logger = logging.getLogger(__name__)
_RETRY_S = 60


class Saver:
    def __init__(self, plan: Plan, learners: Learners, state: State, tracker: Tracker) -> None:
        self._plan, self._learners, self._state, self._tracker = plan, learners, state, tracker
        self._settings = plan.config.trainer
        self._interval_s = self._settings.save_interval_s or math.inf
        self._timer = time.monotonic() + self._interval_s
        self._writing: asyncio.Task[None] | None = None

    @property
    def folder(self) -> Path:
        return names.checkpoint_folder(self._plan.run_dir, self._state.step)

    def note_validation(self, metrics: dict[str, float]) -> None:
        name, best = self._settings.keep_best_metric, self._state.best
        if not name:
            return
        if name not in metrics:
            raise UserError(
                f"trainer.keep_best_metric={name} is no validation metric. Choose from: {', '.join(metrics)}."
            )
        sign = 1 if self._settings.keep_best_mode == "max" else -1
        if self._state.step and (best.get("metric") != name or sign * metrics[name] > sign * best["value"]):
            self._state.best = {"metric": name, "step": self._state.step, "value": metrics[name]}

    def is_due(self) -> bool:
        return self._is_asked_for() or time.monotonic() >= self._timer

    def _is_asked_for(self) -> bool:
        every, step = self._settings.save_freq, self._state.step
        return (every > 0 and step % every == 0) or self._state.best.get("step") == step

    async def save(self) -> dict[str, float]:
        """Save, and return how long training was held up. If the disk is full, training goes on all the same."""
        with span("save_checkpoint", timing := dict[str, float]()):
            await self.wait()
            self._timer = time.monotonic() + self._interval_s
            await self._learners.all("snapshot", self._state.versions, self._settings.async_save)
            self._writing = asyncio.create_task(
                self._try_to_write(copy.deepcopy(self._state), not self._is_asked_for())
            )
            if not self._settings.async_save:
                await self.wait()
        return timing

    async def wait(self) -> None:
        if self._writing:
            await asyncio.shield(self._writing)
            self._writing = None

    async def save_last(self, export: bool, stop: StopRequest) -> None:
        """What is not saved now is lost, so a full disk gets some time to be cleared."""
        await self.wait()
        patience = self._settings.resource_timeout_s
        deadline = time.monotonic() + patience
        while True:
            try:
                await self._complete(export and not stop.requested.is_set())
                break
            except OSError as error:
                if time.monotonic() >= deadline:
                    raise RunError(f"{self._failure(error)} The same command resumes the run.") from None
                waiting = f"Trying again for {patience:g} s (trainer.resource_timeout_s)."
                self._tracker.warn(f"last_save_{deadline}", f"{self._failure(error)} {waiting}")
                await asyncio.sleep(min(2, patience))
        logger.info("Step %d is saved in %s", self._state.step, self.folder)

    async def _complete(self, export: bool) -> None:
        self._tracker.flush()
        if not self.folder.exists():
            await self._learners.all("snapshot", self._state.versions, False)
            await self._write(self._state, timed=False)
        (self.folder / names.TIMED).unlink(missing_ok=True)
        if export and await asyncio.to_thread(ensure_export, self.folder):
            message = f"{self.folder / names.EXPORT} was damaged, and has been written again."
            self._tracker.warn("export_damaged", message)

    async def _try_to_write(self, state: State, timed: bool) -> None:
        try:
            await self._write(state, timed)
        except OSError as error:
            self._timer = min(self._timer, time.monotonic() + _RETRY_S)
            since = max(names.checkpoints(self._plan.run_dir), default=0)
            self._tracker.warn(f"save_failed_{since}", f"{self._failure(error)} Training goes on.")

    def _failure(self, error: OSError) -> str:
        return (
            f"A checkpoint could not be written to {self._plan.run_dir} ({error.strerror or error}). "
            "The earlier ones are whole. Free some space on that disk."
        )

    async def _write(self, state: State, timed: bool) -> None:
        partial = self._plan.run_dir / f"{names.PARTIAL}{os.getpid()}-{state.step}"
        try:
            partial.mkdir(exist_ok=True)
            calls = [rank.call("write_snapshot", partial) for rank in self._learners.ranks]
            # Wait for all even if one fails, lest the others write into a deleted folder.
            if (await asyncio.wait(calls, timeout=self._settings.stall_timeout_s))[1]:
                raise WorkerLost(f"Writing {partial} took over trainer.stall_timeout_s.")
            checksums = {name: value for call in calls for name, value in call.result().items()}
            if timed:
                (partial / names.TIMED).touch()
            self._tracker.flush()  # a resume must find the history up to its step
            folder = await asyncio.to_thread(manifest.publish, partial, state, checksums)
        except OSError:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        if "hf_model" in self._plan.config.actor.checkpoint.save_contents:
            await asyncio.to_thread(ensure_export, folder)
        await asyncio.to_thread(
            manifest.prune, self._plan.run_dir, self._settings.max_actor_ckpt_to_keep, state.best.get("step")
        )
