"""Tensors cut along their first dimension, one safetensors file a rank. Reading them runs no code."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from verl_ext.checkpoint.files import as_os_error
from verl_ext.core.errors import UserError


class Shard(NamedTuple):
    values: Tensor
    first_row: int
    shape: tuple[int, ...]
    """Of the whole tensor."""


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    apart, seen = {}, set[int]()
    for name, tensor in tensors.items():  # safetensors refuses two names for one tensor, as of a tied head
        apart[name] = (tensor.clone() if tensor.data_ptr() in seen else tensor).contiguous()
        seen.add(tensor.data_ptr())
    with as_os_error():
        save_file(apart, path, metadata)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private


def write_shards(part: Path, rank: int, shards: dict[str, Shard]) -> Path:
    path = part.with_name(f"{part.name}_rank_{rank}.safetensors")
    path.parent.mkdir(exist_ok=True)
    places = {name: [shard.first_row, shard.shape] for name, shard in shards.items()}
    write_tensors(path, {name: shard.values for name, shard in shards.items()}, {"places": json.dumps(places)})
    return path


def buckets_of(shapes: dict[str, tuple[int, ...]], most_numbers: int) -> list[list[str]]:
    """Cut names into runs of bounded size. A larger tensor goes alone."""
    buckets: list[list[str]] = []
    used = 0
    for name, shape in shapes.items():
        size = torch.Size(shape).numel()
        if not buckets or used + size > most_numbers:
            buckets.append([])
            used = 0
        buckets[-1].append(name)
        used += size
    return buckets


def bare_name(name: str) -> str:
    """Format 1 loaded some wrappers as their language model alone, and gave the critic the whole of others."""
    return name.replace("language_model.", "", 1)


class ShardReader:
    """Reads any rows of any tensor of a part, however many ranks wrote it."""

    def __init__(self, part: Path) -> None:
        self._part = part
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._pieces: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        for path in sorted(part.parent.glob(f"{part.name}_rank_*.safetensors")):
            file = safe_open(path, "pt")
            for name, (first_row, shape) in json.loads(file.metadata()["places"]).items():
                self.shapes[name] = tuple(shape)
                self._pieces[name][first_row] = file
        self._by_bare_name = {bare_name(name): name for name in self.shapes}

    def find(self, name: str) -> str | None:
        """The name under which the part has this tensor."""
        return name if name in self.shapes else self._by_bare_name.get(bare_name(name))

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if (found := self.shapes.get(self.find(name) or name)) != shape:
            raise UserError(
                f"{self._part} does not fit the model: {name} should have the shape {shape}, but has "
                f"{found or 'none'}. Resume with the model and LoRA settings that wrote it."
            )

    def read(self, name: str, rows: range | None = None) -> Tensor:
        name = self.find(name) or name
        pieces = [(first, file.get_tensor(name)) for first, file in sorted(self._pieces[name].items())]
        wanted = [
            piece if rows is None else piece[max(rows.start - first, 0) : max(rows.stop - first, 0)]
            for first, piece in pieces
        ]
        return wanted[0] if len(wanted) == 1 else torch.cat(wanted)
