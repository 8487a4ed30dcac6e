"""Scores a model as validation does, with rollout workers and no learner."""

import json
import logging
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_ext.checkpoint import names
from verl_ext.checkpoint.manifest import newest_verified
from verl_ext.config.resolved import with_model
from verl_ext.config.schema import Config, Model
from verl_ext.config.settings import DataSettings, RolloutSettings, TrainerSettings
from verl_ext.core.errors import UserError
from verl_ext.core.summaries import Group
from verl_ext.core.task import Task
from verl_ext.core.text import safe_message
from verl_ext.run.launch import prepared_run
from verl_ext.run.stop import StopRequest, run_until_stopped
from verl_ext.system.durable import write_atomically
from verl_ext.tracking.validation import Answer, SourceSummary, evaluation_summary

if TYPE_CHECKING:
    from verl_ext.data.stream import TaskStream
    from verl_ext.run.supervisor import Supervisor
    from verl_ext.runtime.workers import Workers

logger = logging.getLogger(__name__)


def evaluate(
    config: Config, objects: Mapping[str, Any] | None = None, save: Path | None = None
) -> dict[str, SourceSummary]:
    """Score the config's model, which may be a checkpoint or a run folder. `save` names a file for the answers."""
    if save and save.exists():
        raise UserError(f"{save} exists. Name a new file for the answers.")
    if save and not os.access(save.absolute().parent, os.W_OK):
        raise UserError(f"The folder of {save} is missing, or cannot be written. Make it, or name another.")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = config.replace(**{"trainer.default_local_dir": str(scratch)})
        given, start_runtime = stack.enter_context(prepared_run(config, objects, trains=False))
        from verl_ext.run.preparation import Preparation
        from verl_ext.run.supervisor import Supervisor
        from verl_ext.run.validation import failure_warnings

        path = _loadable(config.model, scratch, given.plan.config.rollout.dtype)
        run = Preparation(with_model(config, path), given.plan.gpus_per_node, objects)
        run.read_inputs(trains=False)
        plan, stream = run.plan, run.data.validation
        if not stream:
            raise UserError("There is nothing to score. Name a file after the model.")
        logger.info(
            "Scoring %d prompts, %d answer(s) each, with %d rollout worker(s) on %s.",
            len(stream),
            plan.rollout.validation.size,
            plan.config.rollout.num_workers,
            plan.device,
        )
        # -1 keeps the text of every prompt.
        trainer = plan.trainer.replace(dump_prompts=-1 if save else 0, shares_gpus=False)
        new_runtime = start_runtime()

        async def supervise(stop: StopRequest) -> tuple[list[Answer], list[Group]]:
            supervisor = Supervisor(trainer, stop)
            answer = partial(_answer, supervisor, plan.rollout, trainer, plan.data, stream)
            return await supervisor.supervise(new_runtime, answer, before_restart=None)

        answers, groups = run_until_stopped(supervise)
    if save:
        _save_answers(save, groups)
    if dropped := sum(1 for group in groups if not group.episodes):
        logger.warning("%d prompts were too long, and are left out.", dropped)
    for warning in failure_warnings(groups).values():
        logger.warning("%s", safe_message(warning))
    return evaluation_summary(answers)


def _save_answers(file: Path, groups: list[Group]) -> None:
    """Write the answers, and the thumbnails of their images into a folder beside them, as a run does."""
    lines = (json.dumps(line, default=str) + "\n" for group in groups for line in group.transcripts)
    write_atomically(file, "".join(lines))
    for digest, content in (entry for group in groups for entry in group.thumbnails.items()):
        if not (path := file.parent / names.thumbnail(digest)).exists():
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, content)


def _loadable(model: Model, scratch: Path, dtype: Any) -> str:
    """Return a folder or hub name with full weights. A checkpoint or an adapter is first exported to `scratch`."""
    from verl_ext.checkpoint.export import export, has_adapter, merge_adapter

    path = model.path or ""
    exported = scratch / "model"
    if model.lora_adapter_path:
        merge_adapter(path, model.lora_adapter_path, exported)
    elif Path(path, names.MANIFEST).exists() or names.checkpoints(Path(path)):
        checkpoint = newest_verified(Path(path))
        export(checkpoint, exported, merge=has_adapter(checkpoint), dtype=None if dtype == "float32" else dtype)
    return str(exported) if exported.exists() else path


async def _answer(
    supervisor: "Supervisor",
    rollout: RolloutSettings,
    trainer: TrainerSettings,
    data: DataSettings,
    stream: "TaskStream",
    workers: "Workers",
) -> tuple[list[Answer], list[Group]]:
    """Generate and score the answers to every task of the stream."""
    from verl_ext.data.loader import Loader
    from verl_ext.run.validation import Validator

    async def run_group(task: Task, transcribe: bool) -> Group:
        group = await workers.replicas.play(task, validation=True, transcribe=transcribe)
        done.append(task.draw)
        if len(done) % report_every == 0:
            logger.info("%d of %d prompts", len(done), len(stream))
        return group

    done: list[int] = []
    report_every = max(len(stream) // 10, 32)
    loader = Loader(data)
    validator = Validator(
        trainer,
        size=len(stream),
        tasks=partial(loader.task, stream),
        play=run_group,
        engines_at=lambda _: nullcontext(),
    )
    try:
        await loader.start()
        for note in await supervisor.while_starting(
            workers.load_engines(rollout, trainer), "the model to load", workers
        ):
            logger.info("%s", note)
        answering = supervisor.stop.unless_requested(validator.answer(version=0))
        return await supervisor.watching(workers, answering, lambda: f"the answers after the first {len(done)} prompts")
    finally:
        await loader.close()
