"""Which rows are trained on, and which are used for validation."""

import numpy as np

from verl_ext.core.errors import UserError
from verl_ext.core.seeding import derive_seed
from verl_ext.data.order import permutation
from verl_ext.data.rows import Rows

MAX_HELD_OUT = 512


def select(rows: Rows, val_size: int, seed: int, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the training and validation rows. The latter are among `rows` if there are no `val_files`."""
    data = rows.builder.data

    def subset(numbers: np.ndarray, size: int, label: str) -> np.ndarray:
        if not 0 <= size < len(numbers):
            return numbers
        picks = permutation(len(numbers), derive_seed(seed, "subset", label)) if data.shuffle else np.arange(size)
        return numbers[np.sort(picks[:size])]

    train, val = np.arange(len(rows)), np.arange(val_size)
    if not data.val_files and data.val_split and data.val_max_samples:
        size = min(max(1, round(len(train) * data.val_split)), MAX_HELD_OUT)
        val = np.sort(permutation(len(train), derive_seed(seed, "split"))[:size])
        train = train[rows.among(rows.texts_of(val)) < 0]  # copies of a held-out question go too
        if not len(train):
            raise UserError("Holding out validation rows leaves none to train on. Add rows, or set data.val_split=0.")
        copies = len(rows) - len(train) - size
        also = f", and left {copies} copies of them out of training" if copies else ""
        notes.append(f"Held out {size} of {len(rows)} rows for validation (data.val_split){also}.")
    return subset(train, data.train_max_samples, "train"), subset(val, data.val_max_samples, "validation")
