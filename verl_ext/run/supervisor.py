"""Running the trainer on a fleet of workers, and again from the last checkpoint when the fleet is lost."""

import asyncio
import copy
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from verl_ext.checkpoint import run_folder
from verl_ext.checkpoint.manifest import Checkpoint, State
from verl_ext.config.plan import Plan
from verl_ext.core.errors import Interrupted, RunError, UserError, WorkerLost
from verl_ext.run.inputs import Inputs
from verl_ext.run.stop import StopRequest
from verl_ext.run.trainer import Trainer
from verl_ext.runtime.ray.actors import WorkerFailed
from verl_ext.runtime.workers import Fleet
from verl_ext.tracking.tracker import Tracker

logger = logging.getLogger(__name__)
_REPORT_EVERY_S = 60
_KL_COEFFICIENT = "algorithm.kl_ctrl.kl_coef"


@dataclass
class Job:
    """A run that has been checked and owns its folder."""

    plan: Plan
    inputs: Inputs
    tracker: Tracker
    start: Checkpoint | None
    settings: dict[str, Any]

    async def supervise(self, stop: StopRequest) -> State:
        limit = self.plan.config.trainer.max_restarts
        for restart in range(1, limit + 2):
            fleet = Fleet()
            try:
                await while_starting(self.plan, stop, fleet.spawn(self.plan), "the workers to start")
                return await self.run_on(fleet, stop)
            except Exception as error:
                loss = await self._loss_behind(error, fleet)
            finally:
                await dismiss(fleet)
            if stop.requested.is_set():
                raise Interrupted(f"{loss} {stop.error}", stop.error.exit_status - 128)
            if restart > limit:
                break
            self.start = run_folder.newest_usable(self.plan, self.tracker.warn) or self.start
            run_folder.rewind(self.plan.run_dir, self.start, keep_aside=True)
            step = self.start.state.step if self.start else 0
            self.tracker.warn(
                f"restart_{time.time()}", f"{loss} Restarting the workers from step {step} ({restart} of {limit})."
            )
        raise RunError(
            f"{loss} Giving up after {limit} restart(s) (trainer.max_restarts). The same command resumes the run."
        )

    async def run_on(self, fleet: Fleet, stop: StopRequest) -> State:
        plan, inputs = self.plan, self.inputs
        loading = fleet.load(plan, inputs.reward, inputs.code, plan.total_steps(len(inputs.data.train)))
        for note in await while_starting(self.plan, stop, loading, "the models to load"):
            logger.info("%s", note)
        state = await while_starting(self.plan, stop, self._restore(fleet), "the checkpoint to load")
        self.tracker.start(state.step if self.start else None)
        trainer = Trainer(plan, inputs, fleet, self.tracker, state, stop)
        training = trainer.run(self.start.folder if self.start else None)
        await first_of(
            training,
            fleet.watch(),
            _raise_if_insisted(stop),
            _report_waits(trainer.activity),
        )
        return state

    async def _restore(self, fleet: Fleet) -> State:
        plan, start = self.plan, self.start
        state = copy.deepcopy(start.state) if start else State({}, plan.seed, plan.config.algorithm.kl_ctrl.kl_coef)
        if start:
            self._check_base(state, fleet.base_fingerprint)
            moving = plan.config.ref.update_freq > 0
            if moving and start.reference_problem:
                state.inexact = f"the moving reference of step {state.step} was lost"
                self.tracker.warn(
                    f"reference_lost_{state.step}",
                    f"The moving reference in {start.folder} is unusable: {start.reference_problem}. The run goes "
                    "on with the base model in its place, and is no longer exact (see ref.on_load_failure).",
                )
            await fleet.learners.all("restore", start.folder, moving and not start.reference_problem)
            if state.settings.get(_KL_COEFFICIENT) != plan.config.algorithm.kl_ctrl.kl_coef:  # an allowed change
                state.kl_coefficient = plan.config.algorithm.kl_ctrl.kl_coef
            logger.info("Resuming from %s", start.folder)
        state.settings, state.seed, state.base_fingerprint = (
            self.settings,
            plan.seed,
            fleet.base_fingerprint,
        )
        return state

    def _check_base(self, state: State, fingerprint: str) -> None:
        config, key = self.plan.config, "actor_rollout_ref.model.path"
        matters = self.plan.uses_reference or config.model.lora_rank
        if matters and state.base_fingerprint != fingerprint and key not in config.trainer.allow_changes:
            raise UserError(
                f"The weights of {self.plan.model_path} are not those that the run began with, and the reference or "
                f"the adapters depend on them. Restore them, or accept that with 'trainer.allow_changes=[{key}]'."
            )

    @staticmethod
    async def _loss_behind(error: Exception, fleet: Fleet) -> WorkerLost:
        """Return the loss that explains an error, or raise the error if a restart would only repeat it."""
        if isinstance(error, RunError) and not isinstance(error, WorkerLost):
            raise error
        if isinstance(error, WorkerLost) and not isinstance(error, WorkerFailed):
            return error
        if loss := await fleet.first_loss():
            return loss
        raise error


async def while_starting(plan: Plan, stop: StopRequest, work: Coroutine[Any, Any, Any], what: str) -> Any:
    settings = plan.config.trainer
    limit = max(settings.stall_timeout_s, 600) + settings.resource_timeout_s
    try:
        return await stop.unless_requested(asyncio.wait_for(first_of(work, _report_waits(lambda: what)), limit))
    except TimeoutError:
        raise RunError(
            f"Waited {limit:g} s for {what}. If that is to be expected, raise trainer.stall_timeout_s."
        ) from None


async def first_of(*work: Coroutine[Any, Any, Any]) -> Any:
    """Return or raise what ends first, and cancel the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


async def _raise_if_insisted(stop: StopRequest) -> None:
    await stop.insisted.wait()
    raise stop.error


async def _report_waits(describe: Callable[[], str]) -> None:
    """Name what the run waits for, whenever that has been the same thing for a while."""
    subject, since, reported = "", time.monotonic(), 0
    while True:
        await asyncio.sleep(1)
        description = describe()
        if description.partition(" (")[0] != subject:
            subject, since, reported = description.partition(" (")[0], time.monotonic(), 0
        elif (waited := time.monotonic() - since) >= _REPORT_EVERY_S * (reported + 1):
            reported += 1
            logger.info("Waiting %d s so far for %s.", waited, description)


async def dismiss(fleet: Fleet) -> None:
    """End every task that still waits for a worker, and then the workers."""
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=0.1)
    await fleet.kill()
    fleet.disconnect()
