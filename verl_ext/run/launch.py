"""From a config to a finished run: check everything, claim the run folder, start Ray, supervise."""

from __future__ import annotations

import asyncio
import importlib.util
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from verl_ext.checkpoint import names, run_folder
from verl_ext.config.checks import check_plan, guarantee
from verl_ext.config.describe import describe_plan
from verl_ext.config.memory import model_shape
from verl_ext.config.plan import Plan, make_plan
from verl_ext.config.schema import Config
from verl_ext.core.errors import UserError
from verl_ext.core.records import RunResult
from verl_ext.run.stop import StopRequest
from verl_ext.runtime.machine import QUIET_LIBRARIES, gpu_count, shortfall
from verl_ext.runtime.ray.session import environment, joins_cluster, ray_session
from verl_ext.system.signals import Signals, stopping_on_signals
from verl_ext.tracking.console import printable
from verl_ext.tracking.history import METRICS, read_steps
from verl_ext.tracking.loggers import missing_loggers
from verl_ext.tracking.tracker import Tracker

if TYPE_CHECKING:
    from verl_ext.run.supervisor import Job

logger = logging.getLogger(__name__)


def launch(config: Config, notes: Sequence[str] = ()) -> RunResult:
    for note in notes:
        logger.info("%s", note)
    with stopping_on_signals() as signals, environment(QUIET_LIBRARIES), ExitStack() as stack:
        if config.trainer.dry_run:
            return RunResult(dry_run(config))
        with planned(config, stack) as plan:
            job = stack.enter_context(open_job(plan))
        steps = _supervise(job, signals)
    model_dir = names.checkpoint_folder(plan.run_dir, steps) / names.EXPORT
    rows = list(read_steps(plan.run_dir / METRICS))
    result = RunResult(plan.run_dir, steps, rows[-1] if rows else {}, model_dir if model_dir.exists() else None)
    logger.info(
        "Done.%s\nReport: %s", f"\nModel: {model_dir}" if result.model_dir else "", plan.run_dir / "report.html"
    )
    return result


@contextmanager
def planned(config: Config, stack: ExitStack) -> Iterator[Plan]:
    """Yield the plan; afterwards Ray runs until `stack` closes. A private Ray starts only if the block succeeds."""
    if joins_cluster(config):
        stack.enter_context(ray_session(config))
        from verl_ext.runtime.ray.placement import cluster_gpus_per_node

        yield checked(make_plan(config, cluster_gpus_per_node()))
        return
    plan = checked(make_plan(config, gpus := gpu_count()))
    if problem := shortfall(plan, gpus) or missing_engine(plan):
        raise UserError(problem)
    yield plan
    stack.enter_context(ray_session(config))


@contextmanager
def open_job(plan: Plan) -> Iterator[Job]:
    """Read the inputs, find where to start, and take over the run folder."""
    from verl_ext.run.outset import find_outset  # imports torch, which a refused plan should not wait for

    if missing := missing_loggers(plan.config):
        raise UserError(" ".join(missing))
    with run_folder.locked(plan.run_dir):
        outset = find_outset(plan)
        plan, inputs = outset.plan, outset.inputs
        with closing(inputs.data), closing(Tracker(plan, plan.total_steps(len(inputs.data.train)))) as tracker:
            for note in [*outset.notes, guarantee(plan)]:
                logger.info("%s", printable(note))
            if outset.refusal:
                raise outset.refusal
            inputs.try_reward(plan)
            for warning in outset.warnings:
                tracker.warn(*warning)
            with run_folder.writing_to(plan.run_dir):
                run_folder.claim(plan, outset.start, outset.settings)
            logger.info(
                "Starting %d rollout worker(s) (%s) and %d learner(s) on %s.",
                plan.num_rollout_workers,
                plan.engine,
                plan.num_learners,
                plan.device,
            )
            from verl_ext.run.supervisor import Job

            yield Job(plan, inputs, tracker, outset.start, outset.settings)


def dry_run(config: Config) -> Path:
    plan = checked(make_plan(config, gpus := gpu_count()))
    from verl_ext.run.outset import find_outset

    outset = find_outset(plan)
    plan, inputs = outset.plan, outset.inputs
    with closing(inputs.data) as data:
        lines = [describe_plan(plan, len(data.train), len(data.validation or ()), model_shape(outset.model))]
        lines += [f"{'Start':<12} {outset.describe()}", *map(printable, outset.notes)]
        for prompt in inputs.first_prompts(2):
            lines += ["", f"Prompt of draw {prompt.draw} (row {prompt.row}, {len(prompt.token_ids or ())} tokens):"]
            lines += [f"  {printable(line)}" for line in prompt.text.splitlines()]
            lines.append(f"Ground truth: {printable(repr(prompt.ground_truth))[:200]}")
        result = inputs.try_reward(plan)
    lines += ["", f"The reward, called once on a trial answer: {result.score:g} {printable(repr(result.extras))}"]
    with suppress(BrokenPipeError):  # as under `| head`
        print("\n".join(lines), flush=True)  # noqa: T201 (it is the command's output)
    lacking = None if joins_cluster(config) else shortfall(plan, gpus)
    warnings = [message for _, message in outset.warnings]
    for warning in filter(None, [*warnings, lacking, missing_engine(plan), *missing_loggers(config)]):
        logger.warning("%s", warning)
    if outset.refusal:
        raise outset.refusal
    return plan.run_dir


def checked(plan: Plan) -> Plan:
    for note in check_plan(plan):
        logger.info("%s", note)
    return plan


def missing_engine(plan: Plan) -> str | None:
    if plan.engine == "vllm" and not importlib.util.find_spec("vllm"):
        return "vLLM is not installed. Install the `vllm` extra, or set actor_rollout_ref.rollout.name=torch."
    return None


def _supervise(job: Job, signals: Signals) -> int:
    async def main() -> int:
        stop, loop = StopRequest(), asyncio.get_running_loop()
        # Tasks that are cut off by a lost worker fail too; the first error is the one that is reported.
        loop.set_exception_handler(lambda _, context: logger.debug("%s", context))
        signals.listener = lambda number, insists: loop.call_soon_threadsafe(stop.request, number, insists)
        if signals.first:  # Python drops an interrupt that strikes in a destructor
            stop.request(signals.first)
        try:
            return (await job.supervise(stop)).step
        finally:
            signals.listener = None

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:  # a notebook's own loop occupies this thread
            return thread.submit(asyncio.run, main()).result()
    return asyncio.run(main())
