"""The program that generates one generator's items: `python -m <this module> REQUEST_AS_JSON OUTPUT_FILE`.

It is a program of its own because some generators iterate over sets, and so need a fixed `PYTHONHASHSEED`.

reasoning-gym seeds item i with `seed + i`, so two seeds give nearly the same items. And a generator with few possible
questions repeats them. So both splits come from one run of indices, and a hash of each question decides its split.
"""

import hashlib
import json
import math
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

VALIDATION_ONE_IN = 8
"""One question in this many belongs to the validation split."""
MAX_FRUITLESS_ITEMS = 2000
"""After this many items in a row that add nothing to a split, the generator is taken to have no more questions."""
MAX_FAILURES = 50
"""A generator may fail on an unlucky index. This many failures in a row mean that its settings cannot be met."""


@dataclass(frozen=True)
class Request:
    """Which generator to run, and how many items each split needs."""

    name: str
    settings: dict[str, Any]
    seed: int
    sizes: dict[str, int]


def split_of(question: str) -> str:
    """Return a question's split, which is the same under all seeds, sizes and settings."""
    number = int.from_bytes(hashlib.sha256(question.encode()).digest()[:8], "big")
    return "validation" if number % VALIDATION_ONE_IN == 0 else "train"


def distinct_entries(request: Request) -> Iterator[dict[str, Any]]:
    """Yield entries with distinct questions, until both splits are full or the generator has no more."""
    missing, seen, fruitless = dict(request.sizes), set(), 0
    for entry in _entries(request):
        split = split_of(entry["question"])
        if missing[split] and entry["question"] not in seen:
            seen.add(entry["question"])
            missing[split] -= 1
            fruitless = 0
            yield entry
        else:
            fruitless += 1
        if not any(missing.values()) or fruitless == MAX_FRUITLESS_ITEMS:
            return


def _entries(request: Request) -> Iterator[dict[str, Any]]:
    import reasoning_gym
    from reasoning_gym.factory import DATASETS

    known = sorted(DATASETS.keys() - {"composite"})  # a mixture is a list of files here
    if request.name not in known:
        raise ValueError(f"There is no such generator. Choose one of: {', '.join(known)}.")
    accepted = [name for name in DATASETS[request.name][1].__dataclass_fields__ if name not in ("seed", "size")]
    if unknown := sorted(request.settings.keys() - set(accepted)):
        raise ValueError(f"It has no setting '{unknown[0]}'. Its settings: {', '.join(accepted)}.")
    for name, value in request.settings.items():
        default = DATASETS[request.name][1].__dataclass_fields__[name].default
        if isinstance(value, str) and isinstance(default, int | float):  # the text "no" would count as true
            raise ValueError(
                f"{name}={value} should be {'true or false' if isinstance(default, bool) else 'a number'}."
            )
    _seed_globals(request.seed)
    dataset = reasoning_gym.create_dataset(request.name, seed=request.seed, **request.settings)
    failures = 0
    for index in count():
        _seed_globals(request.seed + index)
        try:
            entry = dataset[index]
        except Exception:
            failures += 1
            if failures == MAX_FAILURES:
                raise
            continue
        failures = 0
        if request.name == "time_intervals" and entry["metadata"]["task_type"].startswith("time"):
            # It puts today's date before a time of day, with which a run could not be resumed tomorrow.
            entry["metadata"] |= {key: entry["metadata"][key].split()[-1] for key in ("start_time", "end_time")}
        yield entry


def _seed_globals(seed: int) -> None:
    """Some generators use libraries that draw from the global generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def stored_form(entry: dict[str, Any]) -> dict[str, Any]:
    """Return an entry as JSON values. The whole of it is kept as a Python literal, since scorers need its tuples."""
    return {"question": entry["question"], "answer": entry["answer"], "entry": repr(_as_literal(entry))}


def _as_literal(value: Any) -> Any:
    """Replace what `ast.literal_eval` could not read back, such as NumPy's arrays and sympy's expressions."""
    if isinstance(value, dict):
        return {_as_literal(key): _as_literal(item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(_as_literal, value))
    if hasattr(value, "tolist"):
        return _as_literal(value.tolist())
    is_literal = type(value) in (str, int, bool, type(None)) or (type(value) is float and math.isfinite(value))
    return value if is_literal else str(value)


def _main(request: str, output: str) -> None:
    """Write a line of JSON for each entry. A failure ends the file with a line that has only `error`."""
    with Path(output).open("w", buffering=1) as file:
        try:
            for entry in distinct_entries(Request(**json.loads(request))):
                file.write(json.dumps(stored_form(entry), default=str) + "\n")
        except Exception as error:
            file.write(json.dumps({"error": str(error) or type(error).__name__}) + "\n")


if __name__ == "__main__":
    _main(*sys.argv[1:])
