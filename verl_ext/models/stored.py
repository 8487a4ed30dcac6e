"""A model's files as its makers stored them, in a folder or on the hub."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils.hub import cached_file

from verl_ext.core.errors import UserError
from verl_ext.core.hub import from_pretrained

_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"


def stored_names(path: str) -> list[str]:
    """The tensors' names. Where there is an index, no weight file is downloaded or opened."""
    weight_map, files = _find(path)
    return list(weight_map) or [name for file in files for name in _read(path, file)]


def stored_tensors(path: str) -> dict[str, Tensor]:
    """Memory-mapped, so only those that are used are read."""
    return {name: tensor for file in _find(path)[1] for name, tensor in _read(path, file).items()}


def stored_files(path: str, patterns: list[str]) -> dict[str, bytes]:
    """By relative name, the contents of those that match."""
    if not Path(path).is_dir():
        with suppress(OSError):  # without the hub, those that are cached will do
            from_pretrained(snapshot_download, path, allow_patterns=patterns)
    folder = Path(_fetch(path, "config.json") or _fetch(path, "adapter_config.json") or path).parent
    files = sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _find(path: str) -> tuple[dict[str, str], list[str]]:
    for name in _WEIGHT_FILES:
        if Path(path, name).exists():  # as in transformers, it goes before an index beside it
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
    try:
        return from_pretrained(cached_file, path, filename=name, _raise_exceptions_for_missing_entries=False)
    except OSError as error:
        raise UserError(f"Cannot read the model {path}: {str(error).splitlines()[0]}") from None
