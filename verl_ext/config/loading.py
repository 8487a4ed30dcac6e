"""From Hydra overrides, or a dict, to a checked config and the notes that go with it."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from verl_ext.config.checks import check_config
from verl_ext.config.keys import FIELDS, flatten, nest
from verl_ext.config.overrides import GROUPS, prepare_override
from verl_ext.config.schema import Config
from verl_ext.config.secrets import note_logins, note_variables
from verl_ext.config.translation import translate
from verl_ext.core.errors import UserError

# A wheel carries the checkout's config/ inside the package.
_PACKAGED = Path(__file__).resolve().parents[1] / "presets"
CONFIG_DIR = _PACKAGED if _PACKAGED.is_dir() else _PACKAGED.parents[1] / "config"
Override = str | Mapping[str, Any]
"""Either the text `key=value`, or a mapping of values whose keys are dotted or nested."""
_NAMED_ENTRIES = "reward.functions", "distillation.teacher_models"
"""The settings that hold sections under names of the user's choice. An error in one is reported with its full path."""

ConfigStore.instance().store(name="schema", node=Config().model_dump(mode="json"))


def load_config(overrides: Sequence[Override], config_name: str = "dapo") -> tuple[Config, list[str]]:
    """Compose and check a config as the command line does. Returns it with notes for the user."""
    return config_from_dict(compose_settings(overrides, config_name), given=override_keys(overrides))


def compose_settings(overrides: Sequence[Override], config_name: str) -> dict[str, Any]:
    """Apply presets and overrides to a base config, and return the nested values, not yet checked."""
    texts: list[str] = []  # for Hydra
    values: dict[str, Any] = {}  # set after Hydra has composed, so that it does not parse or interpolate them
    for override in overrides:
        if isinstance(override, str):
            texts.append(prepare_override(override))
            values.pop(_key_of(override), None)  # this override replaces an earlier mapping's value
            continue
        for key, value in _leaves(override).items():
            if key in GROUPS and not isinstance(value, Mapping):
                texts.append(f"{key}={value}")
            else:
                values[key] = value
    with hydra_errors(), initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        return with_values(resolve(with_named_cluster(compose(config_name, texts), texts)), values)


def with_named_cluster(composed: DictConfig, overrides: Sequence[str]) -> DictConfig:
    """Apply a `cluster=` preset again over an `experiment=` beside it, except for the keys that are overridden.

    Hydra applies the experiment last, but its share of a GPU's memory is for the cluster that it was sized for.
    """
    named = {_key_of(override).lstrip("~"): override.partition("=")[2] for override in overrides}
    preset = CONFIG_DIR / "cluster" / f"{named.get('cluster')}.yaml"
    if "experiment" in named and preset.is_file():
        for key, value in _leaves(yaml.safe_load(preset.read_text())).items():
            if not any(f"{key}.".startswith(f"{name}.") for name in named):
                OmegaConf.update(composed, key, value)
    return composed


def with_values(tree: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the tree with these values set. Mappings are merged, and text is not interpolated."""
    changed = copy.deepcopy(dict(tree))
    for key, value in _leaves(values).items():
        *parents, name = key.split(".")
        node = changed
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        merges_nothing = value == {} and isinstance(node.get(name), dict)
        if not merges_nothing:
            node[name] = value
    return changed


def _leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    flat = flatten(values, is_leaf=lambda _: False, keep_empty=True)
    return {key.lstrip("+"): value for key, value in flat.items()}


def _key_of(override: str) -> str:
    return override.lstrip("+").partition("=")[0]


def config_from_dict(
    tree: Mapping[str, Any], given: Collection[str] | None = None, in_file: Collection[str] = ()
) -> tuple[Config, list[str]]:
    """Check nested settings, such as a run's config.yaml; the schema supplies what is missing.

    `given` names the keys that the user chose, as against a preset's. By default that is all of them.
    `in_file` names those that they chose in a YAML file, which give way to `given`.
    """
    note_logins(tree)
    settings, notes = translate(tree, flatten(tree) if given is None else given, in_file)
    try:
        config = Config.model_validate(nest(settings))
    except ValidationError as error:
        raise UserError(_explain(error)) from None
    return config, notes + check_config(config)


def override_keys(overrides: Collection[Override]) -> set[str]:
    """Return the dotted keys that these overrides set."""
    keys: set[str] = set()
    for override in overrides:
        keys.update([_key_of(override)] if isinstance(override, str) else _leaves(override))
    return keys


def resolve(composed: DictConfig) -> dict[str, Any]:
    """Expand the interpolations, and note which values came from environment variables."""
    resolved = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    note_variables(cast(dict[str, Any], OmegaConf.to_container(composed)), resolved)
    return resolved


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Turn what Hydra finds wrong with the overrides or a YAML file into one plain message."""
    try:
        yield
    except OverrideParseException as error:
        raise UserError(
            f"cannot read the argument {error.override.lstrip('+')!r}. Write KEY=VALUE, and quote text that has "
            "brackets, commas or other punctuation twice, as in KEY=\"'some {text}'\"."
        ) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        message = str(error).split("Config search path:")[0].split("\n    full_key:")[0].strip()
        raise UserError(f"{message}: {error.__cause__}" if error.__cause__ else message) from None


def _explain(error: ValidationError) -> str:
    """Write one line for each bad setting. pydantic itself reports each member of a union separately."""
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        # The path may go on past the key, with a list's index or the name of a union's member.
        path = [str(part) for part in problem["loc"]]
        prefixes = (".".join(path[: end + 1]) for end in range(len(path)))
        key = next((prefix for prefix in prefixes if prefix in FIELDS and prefix not in _NAMED_ENTRIES), ".".join(path))
        reasons.setdefault(f"{key}={problem['input']!r}", []).append(problem["msg"].replace("Input ", "it ", 1))
    return "\n".join(f"{setting}: {', or '.join(messages)}." for setting, messages in reasons.items())
