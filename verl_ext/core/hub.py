"""Models on the hub. `name@revision` stands for one state of a repository, wherever a model's path may."""

import re
from pathlib import Path
from typing import Any

_WITH_REVISION = re.compile(r"(?P<name>[\w.-]+(/[\w.-]+)?)@(?P<revision>.+)")


def split_revision(path: str) -> tuple[str, str | None]:
    found = None if Path(path).exists() else _WITH_REVISION.fullmatch(path)
    return (found["name"], found["revision"]) if found else (path, None)


def with_revision(name: str, revision: str | None) -> str:
    return f"{split_revision(name)[0]}@{revision}" if revision and not Path(name).exists() else name


def from_pretrained(load: Any, path: str, **options: Any) -> Any:
    """Call one of transformers' or peft's loaders, such as `AutoConfig.from_pretrained`."""
    name, revision = split_revision(path)
    return load(name, revision=revision, **options)


def find_file(path: str, name: str) -> Path:
    """One file of a folder or a hub model. Raises `OSError` or `ValueError` if there is none."""
    from huggingface_hub import hf_hub_download

    if (folder := Path(path).expanduser()).exists():
        return (folder / name).resolve(strict=True)
    return Path(from_pretrained(hf_hub_download, path, filename=name))


def current_revision(path: str) -> str | None:
    """The commit that a hub name means now. None for a folder, or for a name that loading will find fault with."""
    for name in () if Path(path).expanduser().exists() else ("config.json", "adapter_config.json"):
        try:
            return find_file(path, name).parent.name  # the cache has a folder for each commit
        except (OSError, ValueError):
            continue
    return None
