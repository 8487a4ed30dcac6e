"""Models on the Hugging Face hub. Wherever a model's path is accepted, `name@revision` names one of its commits."""

import re
from pathlib import Path
from typing import Any

_WITH_REVISION = re.compile(r"(?P<name>[\w.-]+(/[\w.-]+)?)@(?P<revision>.+)")  # Qwen/Qwen3-4B@main


def split_revision(path: str) -> tuple[str, str | None]:
    """Split `name@revision`. A path that exists on disk has no revision."""
    found = None if Path(path).exists() else _WITH_REVISION.fullmatch(path)
    return (found["name"], found["revision"]) if found else (path, None)


def with_revision(name: str, revision: str | None) -> str:
    """Pin a hub name to a revision. A local folder is returned as it is."""
    return f"{split_revision(name)[0]}@{revision}" if revision and not Path(name).exists() else name


def from_pretrained(load: Any, path: str, **options: Any) -> Any:
    """Call one of transformers' or peft's loaders, such as `AutoConfig.from_pretrained`."""
    name, revision = split_revision(path)
    return load(name, revision=revision, **options)


def find_file(path: str, name: str) -> Path:
    """Return the local path of one file of a folder or a hub model. Raise `OSError` or `ValueError` if it has none."""
    from huggingface_hub import hf_hub_download

    if (folder := Path(path).expanduser()).exists():
        return (folder / name).resolve(strict=True)
    return Path(from_pretrained(hf_hub_download, path, filename=name))


def current_revision(path: str) -> str | None:
    """Return the commit that a hub name points to now, or None for a folder or a name that cannot be found."""
    if Path(path).expanduser().exists():
        return None
    for name in ("config.json", "adapter_config.json"):
        try:
            return find_file(path, name).parent.name  # the cache has a folder for each commit
        except (OSError, ValueError):
            continue
    return None
