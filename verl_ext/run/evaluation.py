"""Scores a model as validation does, with one rollout worker in this process."""

import json
import logging
import os
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_ext.checkpoint import names
from verl_ext.checkpoint.manifest import newest_verified
from verl_ext.config.resolved import with_model
from verl_ext.config.schema import Config, Model
from verl_ext.config.settings import RolloutSettings, TrainerSettings
from verl_ext.core.errors import UserError
from verl_ext.core.summaries import Attempt, Group
from verl_ext.core.task import Task
from verl_ext.core.text import safe_message
from verl_ext.run.launch import prepared_run
from verl_ext.run.stop import run_until_stopped
from verl_ext.system.durable import write_atomically
from verl_ext.system.machine import local_threads
from verl_ext.tracking.validation import Answer, SourceSummary, evaluation_summary

if TYPE_CHECKING:
    from verl_ext.data.loader import Loader
    from verl_ext.data.stream import TaskStream

logger = logging.getLogger(__name__)


def evaluate(
    config: Config, objects: Mapping[str, Any] | None = None, save: Path | None = None
) -> dict[str, SourceSummary]:
    """Score the config's model, which may be a checkpoint or a run folder. `save` names a file for the answers."""
    if save and (save.exists() or not os.access(save.absolute().parent, os.W_OK)):
        raise UserError(f"{save} exists, or its folder cannot be written. Name a new file for the answers.")
    with prepared_run(config, objects, starts_workers=False) as (given, _), tempfile.TemporaryDirectory() as scratch:
        from verl_ext.data.loader import Loader
        from verl_ext.run.preparation import Preparation
        from verl_ext.run.validation import failure_warnings

        loadable = with_model(config, _loadable(config.model, Path(scratch)))
        run = Preparation(loadable, given.plan.gpus_per_node, objects)
        run.read_inputs(trains=False)
        plan, stream = run.plan, run.data.validation
        if not stream:
            raise UserError("There is nothing to score. Name a file after the model.")
        logger.info("Scoring %d prompts, %d answer(s) each.", len(stream), plan.rollout.validation.size)
        validation = plan.trainer.replace(dump_prompts=-1 if save else 0)  # -1 keeps the text of every prompt
        answers, groups = run_until_stopped(
            lambda stop: stop.unless_requested(_answer(plan.rollout, validation, Loader(plan.data), stream))
        )
    if save:
        lines = (json.dumps(line, default=str) + "\n" for group in groups for line in group.transcripts)
        write_atomically(save, "".join(lines))
    if dropped := sum(1 for group in groups if not group.episodes):
        logger.warning("%d prompts were too long, and are left out.", dropped)
    for warning in failure_warnings(groups).values():
        logger.warning("%s", safe_message(warning))
    return evaluation_summary(answers)


def _loadable(model: Model, scratch: Path) -> str:
    """Return a folder or hub name with full weights. A checkpoint or an adapter is first exported to `scratch`."""
    from verl_ext.checkpoint.export import export, has_adapter, merge_adapter

    path = model.path or ""
    exported = scratch / "model"
    if model.lora_adapter_path:
        merge_adapter(path, model.lora_adapter_path, exported)
    elif Path(path, names.MANIFEST).exists() or names.checkpoints(Path(path)):
        checkpoint = newest_verified(Path(path))
        export(checkpoint, exported, merge=has_adapter(checkpoint))
    return str(exported) if exported.exists() else path


async def _answer(
    rollout: RolloutSettings, validation: TrainerSettings, loader: "Loader", stream: "TaskStream"
) -> tuple[list[Answer], list[Group]]:
    """Generate and score the answers to every task of the stream."""
    from verl_ext.rollout.worker import RolloutWorker
    from verl_ext.run.validation import Validator

    async def run_group(task: Task, transcribe: bool) -> Group:
        group = await worker.play(task, Attempt(ticket=task.draw, validation=True, transcribe=transcribe))
        assert isinstance(group, Group), "Nothing aborts a draw here."
        done.append(task.draw)
        if len(done) % report_every == 0:
            logger.info("%d of %d prompts", len(done), len(stream))
        return group

    worker = RolloutWorker(local_threads())
    done: list[int] = []
    report_every = max(len(stream) // 10, 32)
    try:
        await loader.start()
        for note in await worker.load(replace(rollout, engine=rollout.engine.replace(awaits_weights=False))):
            logger.info("%s", note)
        validator = Validator(
            validation,
            size=len(stream),
            tasks=lambda draw: loader.task(stream, draw),
            play=run_group,
            engines_at=lambda _: nullcontext(),
        )
        return await validator.answer(version=0)
    finally:
        await worker.close()
        await loader.close()
