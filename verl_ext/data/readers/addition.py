"""The quick start's data, generated on the spot: sums of two two-digit numbers."""

from itertools import combinations, product

import pyarrow as pa

from verl_ext.core.seeding import derive_seed
from verl_ext.data.table import Table

OPERANDS = range(10, 100)
VALIDATION_SIZE = 128
NAMES = ("builtin://addition/train", "builtin://addition/validation")


def addition_table(name: str) -> Table:
    held_out = sorted(combinations(OPERANDS, 2), key=lambda pair: derive_seed("addition", *pair))[:VALIDATION_SIZE]
    if name.endswith("validation"):
        pairs = [(a, b) if index % 2 else (b, a) for index, (a, b) in enumerate(held_out)]
    else:
        banned = set(held_out)
        pairs = [(a, b) for a, b in product(OPERANDS, OPERANDS) if (min(a, b), max(a, b)) not in banned]
    columns = {
        "prompt": [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs],
        "data_source": ["addition"] * len(pairs),
        "reward_model": [{"ground_truth": str(a + b)} for a, b in pairs],
    }
    return Table(name, pa.table(columns))
