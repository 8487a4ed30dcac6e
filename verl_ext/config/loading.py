"""From Hydra overrides, or a dict, to a checked config and the notes that go with it."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from verl_ext.compat.verl.keys import ONLY
from verl_ext.config.checks import check_config
from verl_ext.config.keys import FIELDS, flatten, nest
from verl_ext.config.schema import Config
from verl_ext.config.secrets import note_logins, note_variables
from verl_ext.config.translation import translate
from verl_ext.core.errors import UserError

# A wheel carries the checkout's config/ inside the package.
_PACKAGED = Path(__file__).resolve().parents[1] / "presets"
CONFIG_DIR = _PACKAGED if _PACKAGED.is_dir() else _PACKAGED.parents[1] / "config"
GROUPS = ("experiment", "model", "data", "cluster")
Override = str | Mapping[str, Any]
"""`key=value`, or values by key, dotted or nested."""
_NAMED_ENTRIES = "reward.functions", "distillation.teacher_models"
_PARSER = OverridesParser.create()
# One entry of a list or a sweep. A comma within quotes or any kind of brackets does not end it.
_ENTRY = re.compile(r"""'[^']*'|"[^"]*"|(?=[^,\s])(?:\s*(?:\{[^}]*\}|\([^)]*\)|\[[^]]*\]|[^,\s]))+""")
# Signs of Hydra's syntax gone wrong, or of two arguments in one: quotes around these would hide the mistake.
_NOT_PLAIN = re.compile(r"""^['"[=]|(?<!\$)\{|\s\+*[\w.]+\.\w+=""")

ConfigStore.instance().store(name="schema", node=Config().model_dump(mode="json"))


def load_config(overrides: Sequence[Override], config_name: str = "dapo") -> tuple[Config, list[str]]:
    """Compose and check a config as the command line does. Returns it with notes for the user."""
    return config_from_dict(compose_settings(overrides, config_name), given=override_keys(overrides))


def compose_settings(overrides: Sequence[Override], config_name: str) -> dict[str, Any]:
    texts, values = list[str](), dict[str, Any]()
    for override in overrides:
        if isinstance(override, str):
            texts.append(prepare_override(override))
            values.pop(override_keys([override]).pop(), None)  # the later of the two counts
            continue
        for key, value in _leaves(override).items():
            if key in GROUPS and not isinstance(value, Mapping):
                texts.append(f"{key}={value}")
            else:
                values[key] = value
    with hydra_errors(), initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        return with_values(resolve(compose(config_name, texts)), values)


def with_values(tree: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A mapping among the values is merged into what is there. Text is taken as it is, with no interpolation."""
    changed = copy.deepcopy(dict(tree))
    for key, value in _leaves(values).items():
        *parents, name = key.split(".")
        node = changed
        for parent in parents:
            node[parent] = node[parent] if isinstance(node.get(parent), dict) else {}
            node = node[parent]
        node[name] = node[name] if value == {} and isinstance(node.get(name), dict) else value
    return changed


def _leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lstrip("+"): value for key, value in flatten(values, lambda _: False, keep_empty=True).items()}


def config_from_dict(tree: Mapping[str, Any], given: Collection[str] | None = None) -> tuple[Config, list[str]]:
    """Check nested settings, such as a run's config.yaml; the schema supplies what is missing.

    `given` names the keys that the user chose, as against a preset's. By default that is all of them.
    """
    note_logins(tree)
    settings, notes = translate(tree, flatten(tree) if given is None else given)
    try:
        config = Config.model_validate(nest(settings))
    except ValidationError as error:
        raise UserError(_explain(error)) from None
    return config, notes + check_config(config)


def prepare_override(override: str) -> str:
    """Make `+`, `++` and the quotes around plain text optional. Hydra takes any key; the translation judges it."""
    key, equals, value = override.lstrip("+").partition("=")
    if key in GROUPS:
        return key + equals + value
    if not equals or ("." not in key and key not in ONLY) or key.startswith(("~", "hydra.")):
        return override
    if key.endswith(("threshold", "_name")) and re.fullmatch(r"[\d.e-]+(_[\d.e-]+)+", value):
        value = f"'{value}'"  # Hydra would read the range 0.5_2 as the number 0.52
    return f"++{key}={_quoted(value)}"


def _quoted(value: str) -> str:
    """Quote the entries that Hydra's grammar has no room for, such as `données (2).csv`. What it reads stays."""
    if _parses(value):
        return value
    is_list = value.startswith("[") and value.endswith("]")
    entries = _ENTRY.sub(lambda entry: _quoted_entry(entry[0]), value[1:-1] if is_list else value)
    mended = f"[{entries}]" if is_list else entries
    return mended if _parses(mended) else value


def _quoted_entry(entry: str) -> str:
    is_call = entry.endswith(")") and entry.partition("(")[0].strip() in _PARSER.functions.definitions
    if is_call or _NOT_PLAIN.search(entry) or _parses(entry):
        return entry
    return QuotedString(entry, Quote.single).with_quotes()


def _parses(value: str) -> bool:
    if re.fullmatch(r"[\w./-]*", value, re.ASCII):  # the parser is slow, and most values are like this
        return True
    try:
        _PARSER.parse_override(f"key={value}")
    except HydraException:
        return False
    return True


def override_keys(overrides: Collection[Override]) -> set[str]:
    typed = {override.lstrip("+").partition("=")[0] for override in overrides if isinstance(override, str)}
    return typed.union(*(_leaves(override) for override in overrides if not isinstance(override, str)))


def resolve(composed: DictConfig) -> dict[str, Any]:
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
    """One line a setting; pydantic reports each member of a union apart."""
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        prefixes = (".".join(path[: end + 1]) for end in range(len(path)))
        key = next((prefix for prefix in prefixes if prefix in FIELDS and prefix not in _NAMED_ENTRIES), ".".join(path))
        reasons.setdefault(f"{key}={problem['input']!r}", []).append(problem["msg"].replace("Input ", "it ", 1))
    return "\n".join(f"{setting}: {', or '.join(messages)}." for setting, messages in reasons.items())
