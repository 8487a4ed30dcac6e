"""The generator of the quick start's tasks."""

from itertools import combinations, product
from typing import Any

from verl_ext.core.seeding import derive_seed
from verl_ext.data.sources.base import TaskSource

OPERANDS = range(10, 100)
VALIDATION_SIZE = 128


class Addition(TaskSource):
    """Sums of two two-digit numbers. A pair that is held out for validation is not trained on in either order."""

    def __init__(self, name: str, validation: bool) -> None:
        super().__init__(name)
        held_out = sorted(combinations(OPERANDS, 2), key=lambda pair: derive_seed("addition", *pair))[:VALIDATION_SIZE]
        if validation:  # half of the pairs have the larger number first
            self._pairs = [(a, b) if index % 2 else (b, a) for index, (a, b) in enumerate(held_out)]
        else:
            banned = set(held_out)
            self._pairs = [(a, b) for a, b in product(OPERANDS, OPERANDS) if (min(a, b), max(a, b)) not in banned]

    def __len__(self) -> int:
        return len(self._pairs)

    def row(self, index: int) -> dict[str, Any]:
        a, b = self._pairs[index]
        return {
            "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
            "data_source": "addition",
            "reward_model": {"ground_truth": str(a + b)},
        }
