"""All that the policy has sampled for an open draw, in the form that the store and a checkpoint hold.

That is one safetensors file, whose tensors are named `<episode's seed>/<turn's digest>/<finish reason>/<field>`.
"""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import load, save

from verl_ext.core.columns import Columns, PerPosition, Ragged
from verl_ext.core.episode import Segment
from verl_ext.core.model_input import ModelInput
from verl_ext.engines.base import Request

_UNFINISHED = "open"
_RAGGED_KINDS = {"ragged": Ragged, "per_position": PerPosition}


@dataclass
class SavedAnswer:
    """One turn's answer, as far as it has been sampled."""

    segment: Segment = field(default_factory=Segment)
    finish_reason: str | None = None
    turns_asked: int = 0
    """If the episode's turns may overlap, how many it had asked for when this answer was finished."""


Answers = dict[str, SavedAnswer]
"""An episode's answers, by the `turn_digest` of their requests."""


def turn_digest(request: Request) -> str:
    """Name a request by what it asks for, so that an episode that is run again finds its earlier answer."""
    sampling = request.sampling
    limits = sampling.max_tokens, sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p
    content = request.seed, request.prompt.keys, limits, sampling.records_mask, sampling.records_routing
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


def encode_answers(by_seed: dict[int, Answers]) -> bytes:
    return save(
        {
            f"{seed}/{digest}/{answer.finish_reason or _UNFINISHED}/{name}": np.ascontiguousarray(values)
            for seed, answers in by_seed.items()
            for digest, answer in answers.items()
            for name, values in _fields(answer).items()
        }
    )


def decode_answers(file: bytes) -> dict[int, Answers]:
    fields: defaultdict[tuple[str, str, str], dict[str, np.ndarray]] = defaultdict(dict)
    for name, values in load(file).items():
        seed, digest, reason, field_name = name.split("/", 3)
        fields[seed, digest, reason][field_name] = values
    by_seed: dict[int, Answers] = {}
    for (seed, digest, reason), arrays in fields.items():
        answer = SavedAnswer(_segment(arrays), None if reason == _UNFINISHED else reason, int(arrays["turns_asked"][0]))
        by_seed.setdefault(int(seed), {})[digest] = answer
    return by_seed


def _fields(answer: SavedAnswer) -> dict[str, np.ndarray]:
    segment = answer.segment
    numbers = {"tokens": segment.tokens, "versions": segment.versions, "turns_asked": [answer.turns_asked]}
    fields = {name: np.array(values, np.int32) for name, values in numbers.items()}
    for name, column in segment.columns.items():
        if isinstance(column, Ragged):
            kind = "per_position" if isinstance(column, PerPosition) else "ragged"
            fields |= {f"{kind}/{name}": column.values, f"lengths/{name}": column.lengths}
        else:
            fields[f"flat/{name}"] = column
    return fields


def _segment(fields: dict[str, np.ndarray]) -> Segment:
    columns: Columns = {}
    for field_name, values in sorted(fields.items()):
        kind, _, name = field_name.partition("/")
        if kind == "flat":
            columns[name] = values
        elif kind in _RAGGED_KINDS:
            columns[name] = _RAGGED_KINDS[kind](values, fields[f"lengths/{name}"])
    tokens = fields["tokens"].tolist()
    return Segment(ModelInput(tokens), [True] * len(tokens), fields["versions"].tolist(), columns)
