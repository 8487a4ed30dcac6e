"""When and how checkpoints are written."""

import asyncio
import copy
import logging
import os
import shutil
import time
from pathlib import Path

from verl_ext.checkpoint import layout, manifest
from verl_ext.checkpoint.export import ensure_export
from verl_ext.checkpoint.manifest import State
from verl_ext.checkpoint.run_folder import Warn
from verl_ext.cluster.learners import Learners
from verl_ext.config.plan import Plan
from verl_ext.errors import RunError, UserError, WorkerLost
from verl_ext.timeline import span

logger = logging.getLogger(__name__)


class Saver:
    def __init__(self, plan: Plan, learners: Learners, state: State, warn: Warn) -> None:
        self._plan, self._learners, self._state, self._warn = plan, learners, state, warn
        self._settings, self._last_time = plan.config.trainer, time.monotonic()
        self._writing: asyncio.Task[None] | None = None

    @property
    def folder(self) -> Path:
        return layout.checkpoint_folder(self._plan.run_dir, self._state.step)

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
        settings, step = self._settings, self._state.step
        timer = 0 < settings.save_interval_s <= time.monotonic() - self._last_time
        return (
            timer or (settings.save_freq > 0 and step % settings.save_freq == 0) or self._state.best.get("step") == step
        )

    async def save(self) -> dict[str, float]:
        """Save, and return how long training was held up. If the disk is full, training goes on all the same."""
        with span("save_checkpoint", timing := dict[str, float]()):
            await self.wait()
            self._last_time = time.monotonic()
            await self._learners.all("snapshot", self._state.versions, self._settings.async_save)
            self._writing = asyncio.create_task(self._write(copy.deepcopy(self._state)))
            if not self._settings.async_save:
                await self.wait()
        return timing

    async def wait(self) -> None:
        if self._writing:
            try:
                await asyncio.shield(self._writing)
            except OSError as error:
                self._warn(f"save_failed_{self._state.step}", f"{_failure(error)} Training goes on.")
            self._writing = None

    async def save_last(self, export: bool) -> None:
        await self.wait()
        try:
            if not self.folder.exists():
                await self._learners.all("snapshot", self._state.versions, False)
                await self._write(self._state)
            if export and await asyncio.to_thread(ensure_export, self.folder):
                self._warn("export_damaged", f"{self.folder / layout.EXPORT} was damaged, and has been written again.")
        except OSError as error:
            raise RunError(_failure(error)) from None
        logger.info("Step %d is saved in %s", self._state.step, self.folder)

    async def _write(self, state: State) -> None:
        partial = self._plan.run_dir / f"{layout.PARTIAL}{os.getpid()}-{state.step}"
        try:
            partial.mkdir(exist_ok=True)
            calls = [rank.call("write_snapshot", partial) for rank in self._learners.ranks]
            # Wait for all even if one fails, lest the others write into a deleted folder.
            if (await asyncio.wait(calls, timeout=self._settings.stall_timeout_s))[1]:
                raise WorkerLost(f"Writing {partial} took over trainer.stall_timeout_s.")
            checksums = {name: value for call in calls for name, value in call.result().items()}
            folder = await asyncio.to_thread(manifest.publish, partial, state, checksums)
        except OSError:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        if "hf_model" in self._plan.config.actor.checkpoint.save_contents:
            await asyncio.to_thread(ensure_export, folder)
        await asyncio.to_thread(
            manifest.prune, self._plan.run_dir, self._settings.max_actor_ckpt_to_keep, state.best.get("step")
        )


def _failure(error: OSError) -> str:
    return f"A checkpoint could not be written ({error}). The earlier ones are whole. Free some space on that disk."
