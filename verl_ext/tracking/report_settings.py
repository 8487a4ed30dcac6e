"""The report's table of the runs' configs. Values that may be secrets are hidden, because reports get shared."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from verl_ext.checkpoint import names
from verl_ext.config.keys import FIELDS, Flat, flatten
from verl_ext.core.redaction import without_url_secrets
from verl_ext.tracking.history import Row
from verl_ext.tracking.report_values import short_text

MAX_CHARACTERS = 20_000
# Keys with free-form values, such as "ray_kwargs.ray_init.address", and those like "judge.api_key" or "hub_token".
_MAY_BE_SECRET = re.compile(
    r"^ray_kwargs\.|\.(engine|reward)_kwargs\.|(api_?key|secret|password|[._]token)$", re.IGNORECASE
)


def describe_settings(run_dirs: dict[str, Path]) -> Row:
    """Return a row for each key, with its value in each run, and the names of the runs whose config is missing."""
    configs = [_read(run_dir) for run_dir in run_dirs.values()]
    rows = []
    for key in dict.fromkeys(key for config in configs for key in config):
        # If a run's release did not have the key, count that as the default.
        default = json.loads(_as_json(FIELDS[key].default)) if key in FIELDS else None
        known = [config.get(key, default) for config in configs if config]
        texts = [_text(key, config[key], known) if key in config else None for config in configs]
        rows.append({"key": key, "values": texts, "differs": any(value != known[0] for value in known)})
    return {"rows": rows, "missing": [name for name, config in zip(run_dirs, configs, strict=True) if not config]}


def _text(key: str, value: Any, of_all_runs: list[Any]) -> str:
    """Format a value for the table. Hidden values that differ among the runs are numbered, so that this shows."""
    if value and isinstance(value, (str, list)) and _MAY_BE_SECRET.search(key):
        is_shared = all(other == value for other in of_all_runs)
        return "(hidden)" if is_shared else f"(hidden value {of_all_runs.index(value) + 1})"
    text = value if value and isinstance(value, str) else _as_json(value)
    return short_text(without_url_secrets(text), MAX_CHARACTERS)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _read(run_dir: Path) -> Flat:
    """Return a run's config, with the fingerprints of its data and code, which can differ even where paths agree."""
    config: Flat = {}
    with suppress(OSError, ValueError, yaml.YAMLError):
        config |= _parse((run_dir / names.CONFIG).read_text(encoding="utf-8"))
        recorded = json.loads((run_dir / names.IDENTITY).read_bytes())["settings"]
        # The identity stores a fingerprint as "content <hash>".
        config |= {
            f"{key} (fingerprint)": value for key, value in recorded.items() if str(value).startswith("content ")
        }
    return config


@lru_cache(maxsize=1)  # early in a run, parsing takes longer than all the rest of the report
def _parse(text: str) -> Flat:
    tree = yaml.safe_load(text)
    return flatten(tree, is_leaf=lambda key: False, keep_empty=True) if isinstance(tree, dict) else {}
