"""The `eval` command, and the config with which it scores a model."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from verl_ext.checkpoint import names
from verl_ext.checkpoint.manifest import best_of
from verl_ext.compat.verl.keys import ARR
from verl_ext.config.loading import Override, compose_settings, config_from_dict, override_keys, with_values
from verl_ext.config.overrides import GROUPS
from verl_ext.config.schema import Config
from verl_ext.config.secrets import restored
from verl_ext.core.errors import UserError
from verl_ext.run import evaluation
from verl_ext.tracking.validation import format_summary

_MODEL_FILES = ("config.json", "adapter_config.json", names.MANIFEST, names.IDENTITY)
_OVERRIDE = re.compile(r"[+\w.]+=")  # the start of "rollout.n=4" or "+data.key=1"
_GLOB_OR_URL = re.compile(r"\*|://")  # as in "data/*.parquet" or "builtin://addition/train"
_DEFAULTS = ["data.max_response_length=2048", "reward.reward_kwargs.overlong_buffer_cfg.enable=false"]
"""The defaults for a model that has neither a run's config nor a preset."""
_LOCAL_WORKER = {
    "trainer": {"runtime": "local", "nnodes": 1, "n_gpus_per_node": None, "num_learners": None, "dry_run": False},
    "trainer.record_episodes": False,
    "trainer.resume_from_path": None,
    "trainer.resume_mode": "auto",
    "trainer.default_local_dir": None,
    "trainer.project_name": "verl-ext",
    "trainer.experiment_name": "eval",
    "trainer.replay_episodes": None,
    "trainer.max_staleness": 0,
    "trainer.schedule": "fixed_lag",
    f"{ARR}.rollout": {"nnodes": 0, "num_workers": 1},
    f"{ARR}.model.lora_rank": 0,
    f"{ARR}.model.lora_adapter_path": None,
    "critic.model.path": None,
    "trainer.early_stop_patience": None,
    "data.source_weights": None,
}
"""Overrides that turn a training config into one for a single local rollout worker."""


def evaluate(
    model: str, arguments: list[str], k: int | None, as_json: bool, best: bool = False, save: Path | None = None
) -> None:
    model, files, overrides = sort_arguments([model, *arguments])
    model = str(best_of(Path(model))) if best else model
    summary = evaluation.evaluate(evaluation_config(model, files, overrides, k), save=save)
    if as_json:
        print(json.dumps({source: asdict(result) for source, result in summary.items()}))
    else:
        print(format_summary(summary))


def sort_arguments(arguments: list[str]) -> tuple[str, list[str], list[str]]:
    """Split the arguments, which may come in any order, into the model, the data files and the overrides."""
    overrides = [argument for argument in arguments if _OVERRIDE.match(argument) and not Path(argument).exists()]
    files = [argument for argument in arguments if argument not in overrides]
    candidates = [name for name in files if not (Path(name).is_file() or _GLOB_OR_URL.search(name))]
    if not candidates:
        raise UserError("Name the model to score: a hub name, a model folder, a checkpoint or a run.")
    # A folder may also hold data. So prefer one with a model's files, and then a name that must be on the hub.
    model_folders = [name for name in candidates if any(Path(name, file).exists() for file in _MODEL_FILES)]
    hub_names = [name for name in candidates if not Path(name).exists()]
    model = (model_folders or hub_names or candidates)[0]
    files.remove(model)
    return model, files, overrides


def evaluation_config(
    model: str, files: list[str], overrides: Sequence[Override], k: int | None, replaces_reward: bool = False
) -> Config:
    """Return the config for scoring a model. One in a run folder gets that run's settings, unless a preset is named."""
    has_preset = bool(override_keys(overrides) & set(GROUPS))
    run = None if has_preset else _run_folder_of(Path(model))
    if run:
        tree = yaml.safe_load((run / names.CONFIG).read_text())
        if replaces_reward:
            tree["reward"] |= {"custom_reward_function": {}, "functions": {}, "reward_model": {}}
        for override in overrides:
            tree = with_values(tree, _parsed(override) if isinstance(override, str) else override)
    else:
        tree = compose_settings(overrides if has_preset else [*_DEFAULTS, *overrides], "dapo")
    fixed: dict[str, Any] = _LOCAL_WORKER | {f"{ARR}.model.path": model}
    if files:
        fixed["data"] = {"train_files": files, "val_files": files, "val_max_samples": -1}
    if k is not None:
        temperature = tree[ARR]["rollout"]["val_kwargs"]["temperature"]
        if not temperature:  # greedy decoding would give k equal answers
            temperature = 1.0 if k > 1 else 0.0
        fixed[f"{ARR}.rollout.val_kwargs"] = {"n": k, "temperature": temperature}
    tree = with_values(tree, fixed)
    if run:
        tree = restored(tree | {"ray_kwargs": {}})  # the stored config has its secrets hidden
    config, _ = config_from_dict(tree)
    return config


def _run_folder_of(model: Path) -> Path | None:
    """Return the run folder that `model` is, or that holds it at most three levels up. Return None if there is none."""
    if not model.exists():
        return None
    for folder in [model, *model.absolute().parents[:3]]:
        if (folder / names.CONFIG).exists() and (folder / names.IDENTITY).exists():
            return folder
    return None


def _parsed(override: str) -> Any:
    """Turn "a.b=1" into {"a": {"b": 1}}."""
    return OmegaConf.to_container(OmegaConf.from_dotlist([override.lstrip("+")]))
