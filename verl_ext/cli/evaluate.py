"""Scoring a model as validation does, with one rollout worker in this process."""

import asyncio
import json
import logging
import re
import tempfile
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from verl_ext.checkpoint import names
from verl_ext.cli.runs import has_adapter, verified_checkpoint
from verl_ext.config.loading import compose_settings, config_from_dict, override_keys
from verl_ext.config.plan import Plan, make_plan
from verl_ext.core.errors import UserError
from verl_ext.core.records import Group
from verl_ext.core.task import Prompt
from verl_ext.data.stream import PromptStream, open_data
from verl_ext.rewards import RewardSpec
from verl_ext.run.launch import checked, missing_engine
from verl_ext.run.validation import answer_all, scored_answers
from verl_ext.runtime.machine import QUIET_LIBRARIES, gpu_count, kernel_environment, local_threads
from verl_ext.runtime.ray.session import environment, short_temporary_folder
from verl_ext.tracking.validation import evaluation_summary, format_summary

logger = logging.getLogger(__name__)
_PRESET_GROUPS = {"experiment", "model", "data", "cluster"}
_MODEL_FILES = ("config.json", "adapter_config.json", names.MANIFEST, "run.json")
_PLAIN = ["data.max_response_length=2048", "reward.reward_kwargs.overlong_buffer_cfg.enable=false"]


def evaluate(model: str, arguments: list[str], k: int | None, as_json: bool) -> None:
    model, files, overrides = sort_arguments([model, *arguments])
    with short_temporary_folder(), tempfile.TemporaryDirectory() as scratch, environment(QUIET_LIBRARIES):
        plan = _plan(Path(model), overrides, files, k, model)
        with environment(kernel_environment(plan.deterministic)):
            plan = _plan(Path(model), overrides, files, k, _loadable(model, Path(scratch)))
            if problem := missing_engine(checked(plan)):
                raise UserError(problem)
            from verl_ext.models.preflight import check_models  # torch must load within this environment

            reward = RewardSpec.from_config(plan.config)
            with closing(open_data(plan)) as data:
                check_models(plan, data.tokenizer)
                if not data.validation:
                    raise UserError("There is nothing to score. Name a file after the model.")
                reward.check_sources(data.validation.data_sources)
                logger.info(
                    "Scoring %d prompts, %d answer(s) each.", len(data.validation), plan.config.rollout.val_kwargs.n
                )
                groups = asyncio.run(_answer(plan, reward, data.validation))
    if dropped := sum(not group.tags for group in groups):
        logger.warning("%d prompts were too long, and are left out.", dropped)
    if failures := [tag.error for group in groups for tag in group.tags if tag.error]:
        logger.warning("%d answers could not be scored, and count as wrong. The first:\n%s", len(failures), failures[0])
    summary = evaluation_summary(scored_answers(groups))
    print(
        json.dumps({source: asdict(figures) for source, figures in summary.items()})
        if as_json
        else format_summary(summary)
    )


def sort_arguments(arguments: list[str]) -> tuple[str, list[str], list[str]]:
    """The model, the data files and the overrides, in whatever order they came."""
    overrides = [argument for argument in arguments if re.match(r"[+\w.]+=", argument) and not Path(argument).exists()]
    files = [argument for argument in arguments if argument not in overrides]
    models = [name for name in files if not (Path(name).is_file() or re.search(r"\*|://", name))]
    folders = [name for name in models if any(Path(name, own).exists() for own in _MODEL_FILES)]
    if not models:
        raise UserError("Name the model to score: a hub name, a model folder, a checkpoint or a run.")
    files.remove(model := (folders or [name for name in models if not Path(name).exists()] or models)[0])
    return model, files, overrides


def _loadable(model: str, scratch: Path) -> str:
    folder = Path(model)
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{model} is a LoRA adapter. Name its checkpoint, or a folder written by `export --merge`.")
    if not (folder / names.MANIFEST).exists() and not names.checkpoints(folder):
        return model
    from verl_ext.checkpoint.export import export

    checkpoint = verified_checkpoint(folder)
    export(checkpoint, scratch / "model", merge=has_adapter(checkpoint))
    return str(scratch / "model")


def _plan(source: Path, overrides: list[str], files: list[str], k: int | None, model_path: str) -> Plan:
    """A model that lies in a run folder is scored with that run's settings, unless a preset is named."""
    folders = [source, *source.absolute().parents[:3]] if source.exists() else []
    run = next(
        (folder for folder in folders if (folder / "config.yaml").exists() and (folder / "run.json").exists()), None
    )
    tree: Any
    if run and not override_keys(overrides) & _PRESET_GROUPS:
        changes = OmegaConf.to_container(OmegaConf.from_dotlist([override.lstrip("+") for override in overrides]))
        tree = _merged(yaml.safe_load((run / "config.yaml").read_text()), changes)
    else:
        tree = compose_settings(overrides if override_keys(overrides) & _PRESET_GROUPS else _PLAIN + overrides, "dapo")
    rollout: dict[str, Any] = {"nnodes": 0, "num_workers": 1}
    if k is not None:
        temperature = tree["actor_rollout_ref"]["rollout"]["val_kwargs"]["temperature"]
        rollout["val_kwargs"] = {"n": k, "temperature": temperature or float(k > 1)}
    fixed = {
        "actor_rollout_ref": {"model": {"path": model_path, "lora_rank": 0}, "rollout": rollout},
        "data": {"train_files": files, "val_files": files, "val_max_samples": -1} if files else {},
        "trainer": {
            "nnodes": 1,
            "n_gpus_per_node": None,
            "num_learners": None,
            "max_staleness": 0,
            "schedule": "fixed_lag",
        },
    }
    return make_plan(config_from_dict(_merged(tree, fixed))[0], gpu_count())


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


async def _answer(plan: Plan, reward: RewardSpec, prompts: PromptStream) -> list[Group]:
    from verl_ext.rollout.worker import RolloutWorker

    async def discard(_: object) -> None:
        """Only the tags are needed."""

    async def produce(prompt: Prompt) -> Group:
        group = await worker.produce(prompt.draw, prompt, validation=True)
        if isinstance(group, int):
            raise asyncio.CancelledError
        done.append(prompt.draw)
        if len(done) % max(len(prompts) // 10, 32) == 0:
            logger.info("%d of %d prompts", len(done), len(prompts))
        return group

    done: list[int] = []
    worker = await RolloutWorker.start(plan, reward, local_threads(), discard)
    try:
        for note in worker.engine.notes:
            logger.info("%s", note)
        return await answer_all(plan, prompts, produce)
    finally:
        await worker.close()
