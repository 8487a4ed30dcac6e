"""Tasks that are only seeds, named `seeds://FIRST-LAST`, for an environment that makes up its own problems."""

import re
from typing import Any

from verl_ext.core.errors import UserError
from verl_ext.data.sources.base import SourceContext, TaskSource


class Seeds(TaskSource):
    """A row for each seed of a range. The environment's `reset` gets the seed, and adds the problem to the prompt."""

    def __init__(self, name: str, seeds: range) -> None:
        super().__init__(name)
        self._seeds = seeds

    def __len__(self) -> int:
        return len(self._seeds)

    def row(self, index: int) -> dict[str, Any]:
        seed = self._seeds[index]
        return {"prompt": f"Task {seed}.", "seed": seed, "data_source": "seeds"}


def open_seeds(entry: str, context: SourceContext) -> list[TaskSource]:
    bounds = re.fullmatch(r"seeds://(\d+)-(\d+)", entry)
    if not bounds or not int(bounds[1]) <= int(bounds[2]) < 2**32:
        raise UserError(f"'{entry}' is no range of seeds below 2**32. Give the first and the last: seeds://0-999.")
    return [Seeds(entry, range(int(bounds[1]), int(bounds[2]) + 1))]
