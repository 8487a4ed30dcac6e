"""Which rows are trained on, and which are used for validation."""

import numpy as np

from verl_ext.core.errors import UserError
from verl_ext.core.seeding import derive_seed
from verl_ext.data.order import permutation
from verl_ext.data.rows import Rows

MAX_HELD_OUT = 512


def select(rows: Rows, val_size: int, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the training and validation rows. The latter are among `rows` if there are no `val_files`."""
    data = rows.settings

    def subset(numbers: np.ndarray, size: int | None, label: str) -> np.ndarray:
        if size is None or size >= len(numbers):
            return numbers
        picks = permutation(len(numbers), derive_seed(data.seed, "subset", label)) if data.shuffle else np.arange(size)
        return numbers[np.sort(picks[:size])]

    train, val = np.arange(len(rows)), np.arange(val_size)
    if data.held_out and data.most_validation_rows != 0:
        size = min(max(1, round(len(train) * data.held_out)), MAX_HELD_OUT)
        val = np.sort(permutation(len(train), derive_seed(data.seed, "split"))[:size])
        train = train[rows.among(rows.texts_of(val)) < 0]  # copies of a held-out question go too
        if not len(train):
            raise UserError("Holding out validation rows leaves none to train on. Add rows, or set data.val_split=0.")
        copies = len(rows) - len(train) - size
        also = f", and left {copies} copies of them out of training" if copies else ""
        notes.append(f"Held out {size} of {len(rows)} rows for validation (data.val_split){also}.")
    return subset(train, data.most_training_rows, "train"), subset(val, data.most_validation_rows, "validation")
