"""Reading a model's files as they were published, from a folder or the hub, without building the model."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor

from verl_ext.core.errors import UserError
from verl_ext.core.hub import from_pretrained

_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"


def stored_names(path: str) -> list[str]:
    """Return the names of the stored tensors. If there is an index, no weight file is downloaded or opened."""
    weight_map, files = _find_weight_files(path)
    return list(weight_map) or [name for file in files for name in _read(path, file)]


def stored_tensors(path: str) -> dict[str, Tensor]:
    """Return the stored tensors by name. They are memory-mapped, so only those that are used are read."""
    _, files = _find_weight_files(path)
    return {name: tensor for file in files for name, tensor in _read(path, file).items()}


def stored_files(path: str, patterns: list[str]) -> dict[str, bytes]:
    """Return the contents of the files that match the glob patterns, by relative path."""
    if not Path(path).is_dir():
        with suppress(OSError):  # if the hub cannot be reached, use the cached files
            from_pretrained(snapshot_download, path, allow_patterns=patterns)
    folder = Path(_fetch(path, "config.json") or _fetch(path, "adapter_config.json") or path).parent
    files = sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _find_weight_files(path: str) -> tuple[dict[str, str], list[str]]:
    """Return the index's map from tensor to file, which is empty if there is no index, and the weight files' names."""
    for name in _WEIGHT_FILES:
        if Path(path, name).exists():  # as in transformers, a single file takes precedence over an index
            return {}, [name]
        if index := _fetch(path, f"{name}.index.json"):
            weight_map = json.loads(Path(index).read_bytes())["weight_map"]
            return weight_map, sorted(set(weight_map.values()))
        if _fetch(path, name):
            return {}, [name]
    raise UserError(f"{path} has no weights: neither {' nor '.join(_WEIGHT_FILES)}, nor an index of such files.")


def _read(path: str, name: str) -> dict[str, Tensor]:
    if not (file := _fetch(path, name)):
        raise UserError(f"{path} lacks {name}, which its index names. Restore that file.")
    return load_file(file) if name.endswith(".safetensors") else torch.load(file, "cpu", weights_only=True, mmap=True)


def _fetch(path: str, name: str) -> str | None:
    """Return the local path of one of the model's files, downloading it if needed, or None if there is no such file."""
    if Path(path).is_dir():
        file = Path(path, name)
        return str(file) if file.is_file() else None
    try:
        return from_pretrained(hf_hub_download, path, filename=name)
    except EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the model {path}: {str(error).splitlines()[0]}") from None
