"""Tensors that are split along their first dimension, and stored as one safetensors file for each rank.

A *part* is a set of such files, such as `actor/model`. Reading one runs no code.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from verl_ext.checkpoint.migrations.tensor_names import NameMatcher
from verl_ext.checkpoint.tensor_files import write_tensors
from verl_ext.core.errors import UserError


class Shard(NamedTuple):
    """The consecutive rows of a tensor that one rank holds."""

    values: Tensor
    first_row: int
    shape: tuple[int, ...]
    """The shape of the whole tensor."""


def write_shards(part: Path, rank: int, shards: dict[str, Shard]) -> Path:
    """Write one rank's file of a part, and return its path."""
    path = part.with_name(f"{part.name}_rank_{rank}.safetensors")
    path.parent.mkdir(exist_ok=True)
    places = {name: [shard.first_row, shard.shape] for name, shard in shards.items()}
    write_tensors(path, {name: shard.values for name, shard in shards.items()}, {"places": json.dumps(places)})
    return path


def buckets_of(shapes: dict[str, tuple[int, ...]], max_elements: int) -> list[list[str]]:
    """Split the names, in order, into buckets of at most `max_elements`. A larger tensor gets a bucket to itself."""
    buckets: list[list[str]] = []
    used = 0
    for name, shape in shapes.items():
        size = torch.Size(shape).numel()
        if not buckets or used + size > max_elements:
            buckets.append([])
            used = 0
        buckets[-1].append(name)
        used += size
    return buckets


class ShardReader:
    """Reads any rows of any tensor of a part, however many ranks wrote it."""

    def __init__(self, part: Path) -> None:
        self._part = part
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: defaultdict[str, dict[int, Any]] = defaultdict(dict)  # by tensor name, then by first row
        for path in sorted(part.parent.glob(f"{part.name}_rank_*.safetensors")):
            file = safe_open(path, "pt")
            for name, (first_row, shape) in json.loads(file.metadata()["places"]).items():
                self.shapes[name] = tuple(shape)
                self._files[name][first_row] = file
        self._names = NameMatcher(self.shapes)

    def find(self, name: str) -> str | None:
        """Return the name under which the part stores this tensor, or None if it does not."""
        return self._names.find(name)

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuse a part that lacks this tensor, or has it in another shape."""
        if (found := self.shapes.get(self.find(name) or name)) != shape:
            raise UserError(
                f"{self._part} does not fit the model: {name} should have the shape {shape}, but has "
                f"{found or 'none'}. Resume with the model and LoRA settings that wrote it."
            )

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """Return these rows of a tensor, or all of them."""
        name = self.find(name) or name
        pieces = [(first, file.get_tensor(name)) for first, file in sorted(self._files[name].items())]
        wanted = [
            piece if rows is None else piece[max(rows.start - first, 0) : max(rows.stop - first, 0)]
            for first, piece in pieces
        ]
        return wanted[0] if len(wanted) == 1 else torch.cat(wanted)
